//! Random jobs with layouts whose arithmetic works out.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use shardwright_cost_model::{
    Architecture, ContextExchange, Determinism, Dispatcher, Estimate, ExpertOverlap, Experts,
    Framework, GraphCapture, Job, Latent, Layout, Lora, MemoryUse, Model, Module, Offload,
    OffloadModule, PipelineSchedule, Planner, Precision, Profile, RecomputeKeys, RecomputeMode,
    StageLayers, Window, Zero,
};
use shardwright_topology::{Cluster, Preset};

use crate::changed;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub model: Model,
    pub cluster: Cluster,
    pub job: Job,
    pub profile: Profile,
    pub layout: Layout,
}

impl Case {
    pub fn planner(&self) -> Planner {
        Planner::new(&self.model, &self.cluster, &self.job, &self.profile).unwrap()
    }

    pub fn stage_memory(&self, stage: u32) -> MemoryUse {
        self.planner()
            .stage_memory(&self.layout, stage % self.layout.pp)
            .unwrap()
            .unwrap()
    }

    pub fn estimate(&self) -> Estimate {
        self.planner().estimate(&self.layout).unwrap()
    }
}

prop_compose! {
    fn models()(
        layers in 2u32..40,
        kv_heads in select(&[1, 2, 4, 6, 8][..]),
        group in 1u32..5,
        head in select(&[16, 64, 128][..]),
        vocab in 100u32..200_000,
        [gated, tied, latent, sparse, shared, windowed] in any::<[bool; 6]>(),
    ) -> Model {
        let hidden = kv_heads * group * head;
        let mut model = Architecture::dense(layers, hidden, kv_heads * group, 3 * hidden, vocab);
        model.kv_heads = kv_heads;
        model.gated = gated;
        model.tied_embeddings = tied;
        model.latent =
            latent.then_some(Latent { q_rank: shared.then_some(96), kv_rank: 64, rope_dim: 8, value_dim: head });
        model.window = windowed.then_some(Window { tokens: 256, layers: layers / 2 });
        model.experts = sparse.then(|| changed(Experts::routed(24, 2, hidden), |experts| {
            (experts.shared_width, experts.leading_dense_layers) = if shared { (hidden, 1) } else { (0, 0) };
            experts.other_dense_layers = if tied { (layers - 1) / 2 } else { 0 };
        }));
        Model::new(model).unwrap()
    }
}

prop_compose! {
    fn choices()(
        zero in select(Zero::ALL),
        recompute in select(crate::PLAIN_RECOMPUTES),
        cp_exchange in select(ContextExchange::ALL),
        schedule in select(PipelineSchedule::ALL),
        offload in select(Offload::ALL),
        sequence_parallel in any::<bool>(),
        [vpp, micro_batch] in prop::array::uniform2(1u32..4),
    ) -> Layout {
        crate::layout(|l| {
            l.zero = zero;
            l.recompute = recompute;
            l.cp_exchange = cp_exchange;
            l.schedule = schedule;
            l.offload = offload;
            l.sequence_parallel = sequence_parallel;
            l.micro_batch = micro_batch;
            l.vpp = if l.is_folded() { 2 } else { vpp };
        })
    }
}

prop_compose! {
    pub fn cases()(
        model in models(),
        mut layout in choices(),
        preset in select(Preset::all()),
        framework in select(Framework::ALL),
        [tp, cp, pp, dp] in prop::array::uniform4(select(&[1, 1, 2, 3, 4, 8][..])),
        micro_batches in 1u32..20,
        seq_len in select(&[1, 100, 2048, 6144][..]),
        [flash, overlap, fp8, deterministic, wide, leaves, hsdp, spread] in any::<[bool; 8]>(),
        skew in 1.0..3.0,
    ) -> Case {
        layout.tp = tp;
        layout.cp = cp;
        layout.pp = pp;
        layout.shard_group = hsdp.then_some(cp);
        layout.ep = if model.architecture().experts.is_some() { dp } else { 1 };
        layout.etp = spread.then_some(1);
        let mut job = Job::bf16(tp * cp * pp * dp, seq_len, dp * layout.micro_batch * micro_batches);
        job.flash_attention = flash;
        job.overlap = overlap;
        job.expert_skew = skew;
        job.determinism = deterministic.then(|| changed(Determinism::default(),
            |d| (d.wide, d.micro_batch_leaves) = (wide, leaves)));
        if fp8 && preset.cluster().device().peak_fp8().is_some() {
            job.precision = Precision::Fp8;
        }
        Case { model, cluster: preset.cluster(), job, profile: Profile::of(framework), layout }
    }
}

prop_compose! {
    /// The same, with any of the features of vendors' recipes.
    pub fn recipes()(
        mut case in cases(),
        modules in subsequence(Module::ALL, 0..4),
        offloaded in subsequence(OffloadModule::ALL, 0..3),
        dispatcher in prop::option::of(select(Dispatcher::ALL)),
        overlap in select(ExpertOverlap::ALL),
        capture in select(GraphCapture::ALL),
        [full_layers, offload_layers, loss_chunks] in prop::array::uniform3(prop::option::of(1u32..6)),
        [reuse, tp_overlap, lean, real, lora, predicts, uneven, counted] in any::<[bool; 8]>(),
        shift in 0u32..4,
    ) -> Case {
        let (layout, job) = (&mut case.layout, &mut case.job);
        let mut keys =
            RecomputeKeys { layers: full_layers, modules: modules.iter().copied().collect(), ..Default::default() };
        keys.mode = Some(layout.recompute.mode()).filter(|&mode| mode != RecomputeMode::None);
        layout.offload_modules = offloaded.into_iter().collect();
        layout.expert_dispatcher = dispatcher;
        layout.expert_overlap = overlap;
        layout.graph_capture = capture;
        layout.offload_layers = offload_layers;
        layout.loss_chunks = loss_chunks;
        layout.reuse_fp32_param = reuse;
        layout.tp_overlap = tp_overlap;
        if let Some(&module) = modules.first().filter(|_| counted) {
            let counts: Vec<u32> = (0..layout.pp).map(|stage| (stage + shift) % 3).collect();
            keys.module_layers = keys.module_layers.with(module, &counts).unwrap();
        }
        // Only modules beside every layer in full are refused, and those layouts stay as they were.
        layout.recompute = keys.try_into().unwrap_or(layout.recompute);
        job.bf16_moments = lean;
        job.gradient_bytes = lean.then_some(2);
        job.fp8_weights = lean && job.precision == Precision::Fp8;
        job.forced_balance = real.then_some(false);
        job.lora = lora.then(|| Lora::of_rank(8));
        job.mtp_layers = predicts.into();
        if uneven {
            let mut sizes: Vec<u32> = case.planner().stages(&case.layout).unwrap().sizes().collect();
            let moved = sizes.last().unwrap().min(&shift).to_owned();
            *sizes.last_mut().unwrap() -= moved;
            let place = shift as usize % sizes.len();
            sizes[place] += moved;
            case.layout.stage_layers = Some(StageLayers::new(sizes).unwrap());
        }
        case
    }
}
