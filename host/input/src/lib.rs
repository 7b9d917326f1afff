#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod error;
mod fields;
mod names;
mod size;
mod text;
#[cfg(feature = "toml")]
mod toml;

pub use error::Error;
pub use fields::{Fields, brief};
pub use names::{did_you_mean, unknown_name};
pub use size::{SizeError, parse_count, parse_flag, parse_number, parse_size};
pub use text::{CONFIG_LIMIT, check_decoded, decode, parse_json, read_json, read_text};
#[cfg(feature = "toml")]
pub use toml::{parse_toml, read_toml};
