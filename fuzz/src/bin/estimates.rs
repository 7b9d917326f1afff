//! Any model, cluster, job and layout that the constructors accept has an estimate or a rejection.
#![no_main]

use shardwright_cost_model::*;
use shardwright_fuzz::{Draw, shown};
use shardwright_topology::Preset;

fn model(draw: &mut Draw<'_>) -> Option<Model> {
    let mut sizes = Architecture::dense(
        draw.count(),
        draw.count(),
        draw.count(),
        draw.count(),
        draw.count(),
    );
    sizes.kv_heads = draw.maybe(Draw::count).unwrap_or(sizes.kv_heads);
    sizes.head_dim = draw.maybe(Draw::count).unwrap_or(sizes.head_dim);
    sizes.gated = draw.any();
    sizes.tied_embeddings = draw.any();
    sizes.embedding_width = draw.maybe(Draw::count);
    sizes.window = draw.maybe(|draw| Window {
        tokens: draw.count(),
        layers: draw.count(),
    });
    sizes.fp8_block = draw.maybe(|draw| [draw.count(), draw.count()]);
    sizes.latent = draw.maybe(|draw| Latent {
        q_rank: draw.maybe(Draw::count),
        kv_rank: draw.count(),
        rope_dim: draw.count(),
        value_dim: draw.count(),
    });
    sizes.experts = draw.maybe(|draw| {
        let mut experts = Experts::routed(draw.count(), draw.count(), draw.count());
        [
            experts.shared_width,
            experts.leading_dense_layers,
            experts.other_dense_layers,
        ] = [(); 3].map(|()| draw.maybe(Draw::count).unwrap_or(0));
        experts
    });
    shown(Model::new(sizes))
}

fn check(draw: &mut Draw<'_>) -> Option<()> {
    let model = model(draw)?;
    let preset = &Preset::all()[draw.below(Preset::all().len() as u32) as usize];
    let mut job = Job::bf16(draw.count(), draw.count(), draw.count());
    job.precision = draw.one_of(Precision::ALL);
    job.flash_attention = draw.any();
    job.overlap = draw.any();
    job.expert_skew = draw.maybe(Draw::any).unwrap_or(job.expert_skew);
    job.determinism = draw.maybe(|draw| {
        let mut determinism = Determinism::default();
        (determinism.micro_batch_leaves, determinism.wide) = draw.any();
        determinism
    });
    let mut profile = Profile::of(draw.one_of(Framework::ALL));
    for (constant, value) in draw.list(2, |draw| (draw.one_of(Constant::ALL), draw.any())) {
        profile = shown(profile.with(constant, value))?;
    }
    let planner = shown(Planner::new(&model, &preset.cluster(), &job, &profile))?;

    let mut layout = Layout::default();
    [
        layout.tp,
        layout.cp,
        layout.pp,
        layout.vpp,
        layout.ep,
        layout.micro_batch,
    ] = [(); 6].map(|()| draw.maybe(Draw::count).unwrap_or(1));
    layout.etp = draw.maybe(Draw::count);
    layout.zero = draw.one_of(Zero::ALL);
    layout.shard_group = draw.maybe(Draw::count);
    layout.recompute = shown(Recompute::try_from(RecomputeKeys {
        mode: draw.maybe(|draw| draw.one_of(RecomputeMode::ALL)),
        layers: draw.maybe(Draw::count),
        modules: draw
            .list(2, |draw| draw.one_of(Module::ALL))
            .into_iter()
            .collect(),
        module_layers: ModuleLayers::default(),
    }))?;
    layout.sequence_parallel = draw.any();
    layout.cp_exchange = draw.one_of(ContextExchange::ALL);
    layout.schedule = draw.one_of(PipelineSchedule::ALL);
    layout.offload = draw.one_of(Offload::ALL);
    let is_offered = shown(planner.check(&layout)).is_some();
    let estimate = shown(planner.estimate(&layout));
    assert!(estimate.is_some() || !is_offered);
    let (seconds, mfu) = estimate.map(|estimate| (estimate.time.total().0, estimate.mfu))?;
    assert!(
        seconds > 0.0 && seconds.is_finite() && mfu.is_finite(),
        "{seconds} {mfu}"
    );
    shown(planner.stage_memory(&layout, draw.count())).map(drop)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(&mut Draw::new(bytes));
});
