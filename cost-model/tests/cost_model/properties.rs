//! What must hold of every estimate.

use proptest::prelude::*;
use proptest::sample::select;
use shardwright_cost_model::{
    Architecture, Estimate, Experts, Framework, Job, Model, Module, Offload, Planner, Profile,
    RecomputeKeys, Space, StageLayers, Zero,
};
use shardwright_topology::{Bandwidth, Cluster, Device, Link, Machine, Preset};

use crate::strategies::{cases, recipes};
use crate::{changed, layout};

/// The cluster with one link, or else its memory, `factor` times as fast.
fn faster(cluster: &Cluster, which: usize, factor: f64) -> Cluster {
    let scaled =
        |bandwidth: Bandwidth| Bandwidth::from_gb_per_s(bandwidth.gb_per_s() * factor).unwrap();
    let (machine, mut device) = (cluster.machine(), *cluster.device());
    let mut links = machine.links().to_vec();
    if let Some(link) = links.get_mut(which) {
        let quicker = Link::new(scaled(link.bandwidth()), link.latency())
            .unwrap()
            .with_wiring(link.wiring());
        *link = quicker.with_efficiency(link.efficiency()).unwrap();
    } else {
        let quicker = Device::new(
            device.memory(),
            scaled(device.memory_bandwidth()),
            device.peak(),
        )
        .unwrap();
        let quicker = quicker
            .with_matmul_efficiency(device.matmul_efficiency())
            .unwrap();
        device = device
            .peak_fp8()
            .map_or(quicker, |fp8| quicker.with_fp8(fp8));
    }
    Cluster::new(
        Machine::new(*machine.levels(), &links)
            .unwrap()
            .with_host_link(*machine.host_link().unwrap()),
        device,
    )
}

fn is_sound(estimate: &Estimate) -> bool {
    let parts = estimate.time.parts().map(|(_, part)| part.0);
    parts
        .chain([estimate.mfu])
        .all(|value| value.is_finite() && value >= 0.0)
        && estimate.time.total().0 > 0.0
}

fn extreme() -> impl Strategy<Value = u32> {
    prop_oneof![6 => Just(1), 2 => Just(2), 1 => select(&[0, 3, 4096, 1 << 14, 1 << 20, 1 << 24, u32::MAX][..])]
}

proptest! {
    #![proptest_config(crate::seeded(3000))]

    #[test]
    fn more_bandwidth_is_never_slower(case in recipes(), which in 0usize..4, factor in 1.0..8.0) {
        let quicker = changed(case, |case| case.cluster = faster(&case.cluster, which, factor));
        prop_assert!(quicker.estimate().time.total().0 <= case.estimate().time.total().0 * (1.0 + 1e-12));
    }

    #[test]
    fn state_never_grows_with_the_zero_stage(case in recipes(), stage in 0u32..8) {
        let state = Zero::ALL.iter().map(|&zero| changed(case, |case| case.layout.zero = zero).stage_memory(stage));
        for pair in state.collect::<Vec<_>>().windows(2) {
            let [less, more] = [pair[0], pair[1]].map(|memory| [memory.weights, memory.gradients, memory.optimizer]);
            prop_assert!(less.iter().zip(more).all(|(&less, more)| more <= less), "{:?}", pair);
        }
    }

    #[test]
    fn activations_never_grow_with_recomputation(case in cases(), stage in 0u32..8) {
        let memory = crate::PLAIN_RECOMPUTES.iter()
            .map(|&mode| changed(case, |case| case.layout.recompute = mode).stage_memory(stage));
        for pair in memory.collect::<Vec<_>>().windows(2) {
            prop_assert!(pair[1].activations <= pair[0].activations
                && pair[1].total() <= pair[0].total(), "{:?}", pair);
        }
    }

    #[test]
    fn the_parts_add_up(case in recipes()) {
        let estimate = case.estimate();
        let (t, m) = (estimate.time, estimate.memory);
        let computing = t.matmul.0 + t.attention.0 + t.elementwise.0 + t.recompute.0 + t.optimizer.0;
        let waiting = t.launch.0 + t.tp.0 + t.cp.0 + t.ep.0 + t.pp.0 + t.dp.0 + t.bubble.0 + t.offload.0;
        crate::assert_near(t.total().0, computing + waiting, 1e-12);
        let state = m.weights.0 + m.gradients.0 + m.optimizer.0;
        prop_assert_eq!(m.total().0, state + m.activations.0 + m.logits.0 + m.gathered.0 + m.buffers.0);
        prop_assert!(is_sound(&estimate), "{:?}", estimate);
    }

    #[test]
    fn stages_hold_the_model_and_the_fullest_is_reported(case in cases()) {
        let stages = (0..case.layout.pp).map(|stage| case.stage_memory(stage).total());
        prop_assert_eq!(stages.max(), Some(case.estimate().memory.total()));
        let whole = changed(case, |case| {
            case.model = Model::new(changed(*case.model.architecture(), |model| model.tied_embeddings = false))
                .unwrap();
            case.layout = layout(|l| (l.pp, l.vpp) = (case.layout.pp, case.layout.vpp));
            case.job.devices = case.layout.pp;
        });
        let weights: u64 = (0..case.layout.pp).map(|stage| whole.stage_memory(stage).weights.0).sum();
        prop_assert!(weights.abs_diff(2 * whole.model.parameters().0) <= 4);
    }

    #[test]
    fn the_fullest_stage_of_a_recipe_is_reported(case in recipes()) {
        let stages = (0..case.layout.pp).map(|stage| case.stage_memory(stage).total());
        prop_assert_eq!(stages.max(), Some(case.estimate().memory.total()));
    }

    #[test]
    fn stating_what_the_framework_would_choose_changes_nothing(case in recipes()) {
        let mut stated = case.planner().settled(&case.layout).unwrap();
        stated.stage_layers = StageLayers::new(case.planner().stages(&case.layout).unwrap().sizes()).ok();
        let (implied, stated) = (case.estimate(), case.planner().estimate(&stated).unwrap());
        prop_assert_eq!(implied.memory, stated.memory);
        crate::assert_near(stated.time.total().0, implied.time.total().0, 1e-12);
    }

    #[test]
    fn one_more_module_costs_time_and_never_memory(case in recipes(), module in select(Module::ALL)) {
        let mut keys = RecomputeKeys { mode: None, ..case.layout.recompute.into() };
        let case = changed(case,
            |case| (case.layout.recompute, case.layout.offload) = (keys.try_into().unwrap(), Offload::None));
        keys.modules = keys.modules.with(module);
        let more = changed(case, |case| case.layout.recompute = keys.try_into().unwrap());
        let (before, after) = (case.estimate(), more.estimate());
        prop_assert!(after.memory.total().0 <= before.memory.total().0 + 2);
        prop_assert!(case.layout.pp > 1 || after.time.recompute.0 >= before.time.recompute.0 * (1.0 - 1e-12));
    }

    #[test]
    fn chunks_hold_every_layer_once(case in recipes()) {
        let layers = case.planner().stages(&case.layout).unwrap().chunks().flatten();
        prop_assert!(layers.eq(0..case.model.architecture().layers));
    }

    #[test]
    fn extreme_input_is_refused_or_answered(
        [layers, hidden, heads, width, vocab, routed] in prop::array::uniform6(extreme()),
        [devices, seq_len, batch] in prop::array::uniform3(extreme()),
        [tp, cp, pp, vpp, ep, etp, micro_batch, shards] in prop::array::uniform8(extreme()),
    ) {
        let mut model = Architecture::dense(layers, hidden, heads, width, vocab);
        model.head_dim = hidden;
        model.experts = (routed > 1).then(|| Experts::routed(routed, 1, width));
        let Ok(model) = Model::new(model) else { return Ok(()) };
        let job = Job::bf16(devices, seq_len, batch.max(devices));
        let Ok(planner) = Planner::new(&model, &Preset::all()[0].cluster(), &job, &Profile::default())
            else { return Ok(()) };
        let layout = layout(|l| {
            [l.tp, l.cp, l.pp, l.vpp, l.ep, l.micro_batch] = [tp, cp, pp, vpp, ep, micro_batch];
            l.etp = Some(etp);
            l.shard_group = Some(shards);
        });
        let space = changed(Space::untuned(), |s| {
            [s.tp, s.cp, s.pp, s.ep, s.etp, s.micro_batch, s.shard_group] =
                [tp, cp, pp, ep, etp, micro_batch, shards].map(Some);
            s.vpp = (vpp != 2).then_some(vpp);
        });
        let report = planner.search(&space, &mut [Estimate::default()]);
        prop_assert_eq!(report.searched == 0, report.rejection.is_some());
        for &framework in Framework::ALL {
            let tuned = changed(space, |s| (s.tune, s.schedule, s.offload) = (true, None, None));
            let report = planner.with_profile(&Profile::of(framework)).search(&tuned, &mut [Estimate::default()]);
            prop_assert_eq!(report.searched == 0, report.rejection.is_some());
        }
        match planner.estimate(&layout) {
            Ok(estimate) => prop_assert!(is_sound(&estimate), "{:?}", estimate),
            Err(rejection) => prop_assert_eq!(planner.check(&layout), Err(rejection)),
        }
    }
}
