//! The LAYOUT flags, which `plan`, `estimate` and `groups` share.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use shardwright_config_io::input::parse_count;
use shardwright_cost_model::{ContextExchange, Offload, PipelineSchedule, Recompute, Space, Zero};

/// One of a library enum's variants, by name.
pub fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(move |given| {
        all.iter()
            .copied()
            .find(|&variant| name(variant) == given)
            .ok_or("unknown value")
    })
}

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
    #[arg(long, value_name = "WHAT", value_parser = one_of(Recompute::ALL, Recompute::name))]
    pub recompute: Option<Recompute>,
}

/// The rarer choices of a layout.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Layout")]
pub struct FinerArgs {
    /// Shard over this many neighbouring replicas, and copy across the rest (HSDP)
    #[arg(long, value_name = "N", value_parser = positive)]
    shard_group: Option<u32>,
    /// Leave norms and residuals whole on every tp rank
    #[arg(long)]
    no_sequence_parallel: bool,
    /// How context parallelism communicates
    #[arg(long, value_name = "KIND", value_parser = one_of(ContextExchange::ALL, ContextExchange::name))]
    cp_exchange: Option<ContextExchange>,
    /// The order of the pipeline's passes [default: 1f1b]
    #[arg(long, value_name = "ORDER", value_parser = one_of(PipelineSchedule::ALL, PipelineSchedule::name))]
    pipeline_schedule: Option<PipelineSchedule>,
    /// What to keep in the host's memory [default: none]
    #[arg(long, value_name = "WHAT", value_parser = one_of(Offload::ALL, Offload::name))]
    offload: Option<Offload>,
}

impl LayoutArgs {
    /// The layouts that agree with the flags given.
    pub fn space(&self, finer: &FinerArgs) -> Space {
        let mut space = Space::default();
        (space.tp, space.cp, space.pp, space.vpp) = (self.tp, self.cp, self.pp, self.vpp);
        (space.ep, space.etp, space.micro_batch) = (self.ep, self.etp, self.micro_batch);
        space.zero = self.zero.map(|stage| Zero::ALL[usize::from(stage)]);
        (space.recompute, space.shard_group, space.cp_exchange) =
            (self.recompute, finer.shard_group, finer.cp_exchange);
        space.sequence_parallel = finer.no_sequence_parallel.then_some(false);
        space.schedule = finer.pipeline_schedule.or(space.schedule);
        space.offload = finer.offload.or(space.offload);
        space
    }
}
