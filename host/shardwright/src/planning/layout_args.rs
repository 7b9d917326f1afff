//! Parsers that the commands share.

pub use shardwright_config_io::input::parse_count as count;
pub use shardwright_config_io::keys::flags::{one_of, positive};
