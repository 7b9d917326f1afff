#![doc = include_str!("../README.md")]

#[macro_use]
mod setters;

mod any_config;
mod arithmetic;
mod blocks;
mod config;
mod cut;
mod families;
mod family;
mod keys;
mod listing;
mod lookup;
mod module;
mod name_map;
mod naming;
mod quantisation;
mod reader;
mod rotary;
mod rules;
mod sizes;

pub use any_config::AnyConfig;
pub use arithmetic::{Arithmetic, ExpertGroups, Router, SlidingWindow};
pub use config::{CONFIG_NAME, ModelConfig};
pub use cut::{Cut, CutKind, Heads, Stage};
pub use family::{MegatronModel, Routing};
pub use keys::Meaning;
pub use listing::{MAX_TENSORS, Shapes};
pub use name_map::{Join, Link, NameMap, Parts, Whole};
pub use naming::embedding_names;
pub use quantisation::Quantisation;
pub use rotary::{Scaling, Yarn};
pub use rules::{SplitRule, is_in_prediction_module, is_tower, split_rules};
pub use shardwright_input::Error;
