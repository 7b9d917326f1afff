//! The LAYOUT flags, which `plan`, `estimate` and `groups` share.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use shardwright_config_io::input::parse_count;
use shardwright_config_io::parse_module_layers;
use shardwright_cost_model::{
    ContextExchange, Dispatcher, ExpertOverlap, GraphCapture, Module, Modules, Offload,
    OffloadModule, PipelineSchedule, Recompute, Space, StageLayers, Zero,
};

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

/// A count from 0 up.
pub fn count(text: &str) -> Result<u32, String> {
    parse_count(text).map_err(|error| error.to_string())
}

/// A count from 1 up, which may be spelt `4k`.
pub fn positive(text: &str) -> Result<u32, String> {
    match count(text)? {
        0 => Err("must be at least 1".to_owned()),
        count => Ok(count),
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
    /// The order of the pipeline's passes
    #[arg(long, value_name = "ORDER", value_parser = one_of(PipelineSchedule::ALL, PipelineSchedule::name))]
    pipeline_schedule: Option<PipelineSchedule>,
    /// What to keep in the host's memory [default: none]
    #[arg(long, value_name = "WHAT", value_parser = one_of(Offload::ALL, Offload::name))]
    offload: Option<Offload>,
    /// Which activations are offloaded [default: all, or attention under MindSpeed]
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = one_of(OffloadModule::ALL, OffloadModule::name))]
    offload_modules: Vec<OffloadModule>,
    /// Offload the activations of only this many layers of each stage
    #[arg(long, value_name = "N", value_parser = positive)]
    offload_layers: Option<u32>,
    /// The layers in each of the pp × vpp chunks, in the model's order
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = count)]
    stage_layers: Option<Vec<u32>>,
    /// Recompute only this many layers of each stage in full
    #[arg(long, value_name = "N", value_parser = count)]
    recompute_layers: Option<u32>,
    /// What the other layers recompute
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = one_of(Module::ALL, Module::name))]
    recompute_modules: Option<Vec<Module>>,
    /// Recompute a module in only so many layers of each stage, as in activation=8,4,4,1
    #[arg(long, value_name = "MODULE=A,B")]
    recompute_module_layers: Vec<String>,
    /// The 16-bit weight serves as half of its master copy
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    reuse_fp32_param: Option<bool>,
    /// The loss takes a micro-batch's tokens in this many pieces
    #[arg(long, value_name = "N", value_parser = positive)]
    loss_chunks: Option<u32>,
    /// How tokens reach their experts
    #[arg(long, value_name = "KIND", value_parser = one_of(Dispatcher::ALL, Dispatcher::name))]
    expert_dispatcher: Option<Dispatcher>,
    /// What hides that exchange
    #[arg(long, value_name = "KIND", value_parser = one_of(ExpertOverlap::ALL, ExpertOverlap::name))]
    expert_overlap: Option<ExpertOverlap>,
    /// Pipeline each of tp's collectives with the product beside it
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true", hide_possible_values = true)]
    tp_overlap: Option<bool>,
    /// What is replayed from a captured graph
    #[arg(long, value_name = "WHAT", value_parser = one_of(GraphCapture::ALL, GraphCapture::name))]
    graph_capture: Option<GraphCapture>,
    /// The part of cp that uses all-to-alls; it implies --cp-exchange hybrid
    #[arg(long, value_name = "N", value_parser = positive)]
    ulysses_degree: Option<u32>,
}

impl LayoutArgs {
    /// The layouts that agree with the flags given.
    pub fn space(&self, finer: &FinerArgs) -> anyhow::Result<Space> {
        let mut space = Space::tuned();
        (space.tp, space.cp, space.pp, space.vpp) = (self.tp, self.cp, self.pp, self.vpp);
        (space.ep, space.etp, space.micro_batch) = (self.ep, self.etp, self.micro_batch);
        space.zero = self.zero.map(|stage| Zero::ALL[usize::from(stage)]);
        (space.recompute, space.shard_group, space.cp_exchange) =
            (self.recompute, finer.shard_group, finer.cp_exchange);
        space.sequence_parallel = finer.no_sequence_parallel.then_some(false);
        space.schedule = finer.pipeline_schedule.or(space.schedule);
        space.offload_modules = finer.offload_modules.iter().copied().collect();
        space.offload_layers = finer.offload_layers;
        let offloads = !space.offload_modules.is_empty() || space.offload_layers.is_some();
        space.offload = finer
            .offload
            .or(offloads.then_some(Offload::Activations))
            .or(space.offload);
        space.stage_layers = finer
            .stage_layers
            .clone()
            .map(StageLayers::new)
            .transpose()?;
        space.recompute_layers = finer.recompute_layers;
        space.recompute_module_layers =
            parse_module_layers(&finer.recompute_module_layers.join(" "))?;
        let is_counted = |module: &&Module| space.recompute_module_layers.on(**module, 0).is_some();
        let named = finer
            .recompute_modules
            .iter()
            .flatten()
            .chain(Module::ALL.iter().filter(is_counted));
        space.recompute_modules =
            Some(named.copied().collect::<Modules>()).filter(|modules| !modules.is_empty());
        space.reuse_fp32_param = finer.reuse_fp32_param;
        space.loss_chunks = finer.loss_chunks;
        space.expert_dispatcher = finer.expert_dispatcher;
        space.expert_overlap = finer.expert_overlap;
        space.tp_overlap = finer.tp_overlap;
        space.graph_capture = finer.graph_capture;
        space.ulysses_degree = finer.ulysses_degree;
        space.cp_exchange = space
            .cp_exchange
            .or(finer.ulysses_degree.map(|_| ContextExchange::Hybrid));
        Ok(space)
    }
}
