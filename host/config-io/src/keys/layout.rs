//! A layout as flags, keywords, files, tables and reports spell it.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use shardwright_cost_model::{
    ContextExchange, Dispatcher, ExpertOverlap, GraphCapture, Layout, Module, ModuleLayers,
    Offload, OffloadModule, PipelineSchedule, Planner, RecomputeKeys, RecomputeMode, Rejection,
    Space, StageLayers, Zero,
};

#[cfg(feature = "clap")]
use super::flags::{Switch, one_of, positive};
use super::lenient::{read, split_items};
use crate::input::parse_count;

/// For some modules, in how many layers of each stage they are recomputed.
type CountsByModule = BTreeMap<Module, Vec<u32>>;

crate::options! {
    /// The choices of a layout that someone stated. Those left out are open to a search, and otherwise
    /// have the defaults of `Layout`.
    #[heading = "Layout"]
    #[derive(Serialize)]
    pub struct LayoutKeys {
        /// Tensor-parallel degree
        #[arg(long, value_name = "N", value_parser = positive)]
        pub tp: Option<u32>,
        /// Pipeline stages
        #[arg(long, value_name = "N", value_parser = positive)]
        pub pp: Option<u32>,
        /// Model chunks on each pipeline stage
        #[arg(long, value_name = "N", value_parser = positive)]
        pub vpp: Option<u32>,
        /// The data-parallel degree. It is what remains of the devices, so it is written and never chosen
        #[serde(skip_deserializing)]
        #[arg(skip)]
        pub dp: Option<u32>,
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
        /// Shard over this many neighbouring replicas, and copy across the rest (HSDP)
        #[arg(long, value_name = "N", value_parser = positive)]
        pub shard_group: Option<u32>,
        /// Sequences in a micro-batch
        #[arg(long, value_name = "N", value_parser = positive)]
        pub micro_batch: Option<u32>,
        /// Which activations the backward pass computes again
        #[arg(long, value_name = "WHAT", value_parser = one_of(RecomputeMode::ALL, RecomputeMode::name))]
        pub recompute: Option<RecomputeMode>,
        /// Whether tp also splits norms and residuals, by token
        #[arg(long = "no-sequence-parallel", switch = false, help = "Leave norms and residuals whole on every tp rank")]
        pub sequence_parallel: Option<bool>,
        /// How context parallelism communicates
        #[arg(long, value_name = "KIND", value_parser = one_of(ContextExchange::ALL, ContextExchange::name))]
        pub cp_exchange: Option<ContextExchange>,
        /// The order of the pipeline's passes
        #[arg(long, value_name = "ORDER", value_parser = one_of(PipelineSchedule::ALL, PipelineSchedule::name))]
        pub pipeline_schedule: Option<PipelineSchedule>,
        /// What to keep in the host's memory [default: none]
        #[arg(long, value_name = "WHAT", value_parser = one_of(Offload::ALL, Offload::name))]
        pub offload: Option<Offload>,
        /// The layers in each of the pp × vpp chunks, in the model's order
        #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = parse_count)]
        pub stage_layers: Option<Vec<u32>>,
        /// Recompute only this many layers of each stage in full
        #[arg(long, value_name = "N", value_parser = parse_count)]
        pub recompute_layers: Option<u32>,
        /// What the other layers recompute
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        #[arg(value_parser = one_of(Module::ALL, Module::name))]
        pub recompute_modules: Option<Vec<Module>>,
        /// Recompute a module in only so many layers of each stage, as in activation=8,4,4,1
        #[serde(serialize_with = "write_counts", deserialize_with = "read_counts")]
        #[arg(long, value_name = "MODULE=A,B", value_parser = parse_counts)]
        pub recompute_module_layers: Vec<CountsByModule>,
        /// The 16-bit weight serves as half of its master copy
        #[arg(long, switch = true)]
        pub reuse_fp32_param: Option<bool>,
        /// Which activations are offloaded [default: all, or attention under MindSpeed]
        #[arg(long, value_name = "A,B", value_delimiter = ',')]
        #[arg(value_parser = one_of(OffloadModule::ALL, OffloadModule::name))]
        pub offload_modules: Option<Vec<OffloadModule>>,
        /// Offload the activations of only this many layers of each stage
        #[arg(long, value_name = "N", value_parser = positive)]
        pub offload_layers: Option<u32>,
        /// How tokens reach their experts
        #[arg(long, value_name = "KIND", value_parser = one_of(Dispatcher::ALL, Dispatcher::name))]
        pub expert_dispatcher: Option<Dispatcher>,
        /// What hides that exchange
        #[arg(long, value_name = "KIND", value_parser = one_of(ExpertOverlap::ALL, ExpertOverlap::name))]
        pub expert_overlap: Option<ExpertOverlap>,
        /// Pipeline each of tp's collectives with the product beside it
        #[arg(long, switch = true)]
        pub tp_overlap: Option<bool>,
        /// What is replayed from a captured graph
        #[arg(long, value_name = "WHAT", value_parser = one_of(GraphCapture::ALL, GraphCapture::name))]
        pub graph_capture: Option<GraphCapture>,
        /// The part of cp that uses all-to-alls; it implies --cp-exchange hybrid
        #[arg(long, value_name = "N", value_parser = positive)]
        pub ulysses_degree: Option<u32>,
        /// The loss takes a micro-batch's tokens in this many pieces
        #[arg(long, value_name = "N", value_parser = positive)]
        pub loss_chunks: Option<u32>,
    }
}

impl LayoutKeys {
    /// Every choice of a sound layout of the planner's job, but those that it leaves to the framework.
    ///
    /// # Errors
    /// As [`Planner::stages`].
    pub fn of(planner: &Planner, layout: &Layout) -> Result<Self, Rejection> {
        let stages = planner.stages(layout)?;
        let (recompute, offloads) = (&layout.recompute, layout.offload.activations());
        let counts = recompute.modules().iter().filter_map(|module| {
            let counts = (0..layout.pp).map(|stage| recompute.module_layers(module, stage));
            Some(CountsByModule::from([(
                module,
                counts.collect::<Option<_>>()?,
            )]))
        });
        Ok(Self {
            tp: Some(layout.tp),
            pp: Some(layout.pp),
            vpp: Some(layout.vpp),
            dp: Some(planner.job().devices / (layout.tp * layout.cp * layout.pp)),
            cp: Some(layout.cp),
            ep: Some(layout.ep),
            etp: Some(layout.etp()),
            zero: Some(layout.zero.stage()),
            shard_group: layout.shard_group,
            micro_batch: Some(layout.micro_batch),
            recompute: Some(recompute.mode()),
            sequence_parallel: Some(layout.sequence_parallel),
            cp_exchange: Some(layout.cp_exchange),
            pipeline_schedule: Some(layout.schedule),
            offload: Some(layout.offload),
            stage_layers: Some(stages.sizes().collect()),
            recompute_layers: recompute.layers(),
            recompute_modules: if_any(recompute.modules().iter()),
            recompute_module_layers: counts.collect(),
            reuse_fp32_param: Some(layout.reuse_fp32_param),
            offload_modules: if_any(layout.offload_modules.iter()).filter(|_| offloads),
            offload_layers: layout.offload_layers.filter(|_| offloads),
            expert_dispatcher: layout.expert_dispatcher,
            expert_overlap: Some(layout.expert_overlap),
            tp_overlap: Some(layout.tp_overlap),
            graph_capture: Some(layout.graph_capture),
            ulysses_degree: layout
                .ulysses_degree
                .filter(|_| layout.cp_exchange == ContextExchange::Hybrid),
            loss_chunks: layout.loss_chunks,
        })
    }

    /// The layouts that agree with these keys.
    ///
    /// # Errors
    /// If two keys contradict each other, or a list of layers is too long.
    pub fn space(&self) -> Result<Space, Rejection> {
        let mut space = Space::default();
        space.tp = self.tp;
        space.pp = self.pp;
        space.vpp = self.vpp;
        space.cp = self.cp;
        space.ep = self.ep;
        space.etp = self.etp;
        space.zero = self.zero.map(Zero::try_from).transpose()?;
        space.shard_group = self.shard_group;
        space.micro_batch = self.micro_batch;
        space.sequence_parallel = self.sequence_parallel;
        space.schedule = self.pipeline_schedule;
        space.stage_layers = self
            .stage_layers
            .clone()
            .map(StageLayers::new)
            .transpose()?;
        space.reuse_fp32_param = self.reuse_fp32_param;
        space.expert_dispatcher = self.expert_dispatcher;
        space.expert_overlap = self.expert_overlap;
        space.tp_overlap = self.tp_overlap;
        space.graph_capture = self.graph_capture;
        space.loss_chunks = self.loss_chunks;
        self.pin_recomputation(&mut space)?;
        self.pin_offloading(&mut space)?;
        self.pin_context_exchange(&mut space)?;
        Ok(space)
    }

    /// The layout that a file or a table states. Its stage sizes may be more or larger than a
    /// [`StageLayers`] holds, as long as they are the framework's own.
    pub(crate) fn layout(mut self, planner: &Planner) -> Result<Layout, Rejection> {
        let Some(sizes) = self.stage_layers.take() else {
            return Ok(self.space()?.pinned_layout());
        };
        let mut space = self.space()?;
        space.stage_layers = StageLayers::new(sizes.iter().copied()).ok();
        with_stage_layers(planner, &space.pinned_layout(), &sizes)
    }

    fn pin_recomputation(&self, space: &mut Space) -> Result<(), Rejection> {
        let mut counts = self.recompute_module_layers.iter().flatten();
        let keys = RecomputeKeys {
            mode: self.recompute,
            layers: self.recompute_layers,
            modules: self.recompute_modules.iter().flatten().copied().collect(),
            module_layers: counts.try_fold(ModuleLayers::default(), |all, (&module, counts)| {
                all.with(module, counts)
            })?,
        };
        if keys != RecomputeKeys::default() {
            space.recompute = Some(keys.try_into()?);
        }
        Ok(())
    }

    fn pin_offloading(&self, space: &mut Space) -> Result<(), Rejection> {
        let modules = if_any(self.offload_modules.iter().flatten().copied());
        let is_detailed = modules.is_some() || self.offload_layers > Some(0);
        let implied = if is_detailed {
            Offload::Activations
        } else {
            Offload::None
        };
        let offload = *space.offload.insert(self.offload.unwrap_or(implied));
        if offload.activations() {
            space.offload_modules = modules.map(FromIterator::from_iter);
            space.offload_layers = self.offload_layers;
        } else if is_detailed {
            let problem =
                "offload_modules and offload_layers need offload to be activations or both";
            return Err(Rejection::Contradiction { problem });
        }
        Ok(())
    }

    fn pin_context_exchange(&self, space: &mut Space) -> Result<(), Rejection> {
        space.cp_exchange = self
            .cp_exchange
            .or(self.ulysses_degree.map(|_| ContextExchange::Hybrid));
        match (space.cp_exchange, self.ulysses_degree) {
            (Some(ContextExchange::Hybrid), degree) => space.ulysses_degree = degree,
            (_, None) | (Some(ContextExchange::Ring), Some(1)) => {}
            (Some(ContextExchange::Ulysses), degree) if degree == self.cp => {}
            _ => {
                let problem = "this ulysses_degree needs cp_exchange to be hybrid";
                return Err(Rejection::Contradiction { problem });
            }
        }
        Ok(())
    }
}

/// The layout with these stage sizes, which it leaves unstated if they are the framework's own.
///
/// # Errors
/// As [`Planner::stages`], or if the sizes differ from the framework's and are too many.
pub fn with_stage_layers(
    planner: &Planner,
    layout: &Layout,
    sizes: &[u32],
) -> Result<Layout, Rejection> {
    let mut layout = *layout;
    layout.stage_layers = None;
    if !planner.stages(&layout)?.sizes().eq(sizes.iter().copied()) {
        layout.stage_layers = Some(StageLayers::new(sizes.iter().copied())?);
    }
    Ok(layout)
}

fn if_any<T>(items: impl Iterator<Item = T>) -> Option<Vec<T>> {
    Some(Vec::from_iter(items)).filter(|items| !items.is_empty())
}

/// Reads text such as `activation=8,4,4,1 mlp=2`, or that of a JSON object of lists.
fn parse_counts(text: &str) -> Result<CountsByModule, String> {
    let mut lists: Vec<(Module, Vec<u32>)> = Vec::new();
    for item in split_items(&text.replace(['=', ':', '{', '}'], " ")) {
        match lists.last_mut() {
            Some((_, counts)) if !item.starts_with(char::is_alphabetic) => {
                counts.push(parse_count(item).map_err(|error| error.to_string())?);
            }
            _ => lists.push((
                read(&item.into()).map_err(|error| error.to_string())?,
                Vec::new(),
            )),
        }
    }
    match lists.iter().find(|(_, counts)| counts.is_empty()) {
        Some((module, _)) => Err(format!("{module} has no count; write it as {module}=2")),
        None => Ok(lists.into_iter().collect()),
    }
}

fn read_counts<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<CountsByModule>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let text = value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned);
    Ok(vec![parse_counts(&text).map_err(serde::de::Error::custom)?])
}

/// The flag may be repeated, but a file has one object, or null.
fn write_counts<S: Serializer>(lists: &[CountsByModule], serializer: S) -> Result<S::Ok, S::Error> {
    let all = BTreeMap::from_iter(lists.iter().flatten());
    Some(all)
        .filter(|all| !all.is_empty())
        .serialize(serializer)
}
