//! The LAYOUT flags, which `plan`, `estimate` and `groups` share.

use shardwright_config_io::input::parse_count;

/// A count from 1 up, which may be spelt `4k`.
pub fn positive(text: &str) -> Result<u32, String> {
    match parse_count(text) {
        Ok(0) => Err("must be at least 1".to_owned()),
        other => other.map_err(|error| error.to_string()),
    }
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Layout")]
pub struct LayoutArgs {
    /// Tensor-parallel degree
    #[arg(long, value_name = "N", value_parser = positive)]
    pub tp: Option<u32>,
    /// Pipeline stages
    #[arg(long, value_name = "N", value_parser = positive)]
    pub pp: Option<u32>,
    /// Model chunks on each pipeline stage
    #[arg(long, value_name = "N", value_parser = positive)]
    pub vpp: Option<u32>,
    /// Context-parallel degree
    #[arg(long, value_name = "N", value_parser = positive)]
    pub cp: Option<u32>,
    /// Expert-parallel degree
    #[arg(long, value_name = "N", value_parser = positive)]
    pub ep: Option<u32>,
    /// Tensor-parallel degree inside an expert
    #[arg(long, value_name = "N", value_parser = positive)]
    pub etp: Option<u32>,
    /// ZeRO stage: 1 shards the optimizer, 2 also gradients, 3 also weights (FSDP)
    #[arg(long, value_name = "STAGE", value_parser = clap::value_parser!(u8).range(0..=3))]
    pub zero: Option<u8>,
    /// Sequences in a micro-batch
    #[arg(long, value_name = "N", value_parser = positive)]
    pub micro_batch: Option<u32>,
    /// Which activations the backward pass computes again
    #[arg(long, value_parser = ["none", "selective", "full"])]
    pub recompute: Option<String>,
}
