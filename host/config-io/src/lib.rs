#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod cluster;
mod columns;
mod job;
pub mod keys;
mod links;
pub mod output;
mod profile;
mod rank_table;
mod runs;
mod saved;
mod serving;
mod table;

pub use cluster::ClusterConfig;
pub use links::{CrossedLink, Links};
pub use profile::{format_profile, framework_named, parse_profile, read_profile, write_profile};
pub use rank_table::{RankDevice, RankServer, RankTable};
pub use runs::{RunRow, parse_runs, read_runs};
pub use saved::SavedLayout;
pub use serving::{
    SavedDeployment, SavedServingProfile, ServingRow, is_serving_table, read_serving_runs,
};
pub use shardwright_families::ModelConfig;
pub use shardwright_input::{self as input, Error};
