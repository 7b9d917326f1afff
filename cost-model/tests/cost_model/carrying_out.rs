//! What follows from a layout: its stages, meshes, flags and caveats.

use proptest::prelude::*;
use shardwright_cost_model::{
    Architecture, Caveat, Estimate, Job, Model, Planner, Profile, Rejection, Space, Stages, Zero,
};
use shardwright_topology::{Bytes, Preset};

use crate::layout;

fn planner(cluster: &str, devices: u32) -> Planner {
    let model = Model::new(Architecture::dense(30, 4096, 32, 11_008, 32_000)).unwrap();
    let cluster = Preset::named(cluster).unwrap().cluster();
    let job = Job::bf16(devices, 4096, Job::usual_batch(devices, 4096));
    Planner::new(&model, &cluster, &job, &Profile::default()).unwrap()
}

#[test]
fn stage_layers_that_do_not_fit_are_refused_with_both_numbers() {
    let refusal = |stages: Result<Stages, Rejection>| stages.unwrap_err().to_string();
    assert_eq!(
        refusal(Stages::listed(4, 2, 2, &[2, 2])),
        "the stage layers list 2 chunks, but pp 2 × vpp 2 is 4"
    );
    assert_eq!(
        refusal(Stages::listed(4, 2, 1, &[u32::MAX, 5])),
        "the stage layers add up to 4294967300, but the model has 4 layers"
    );
    assert!(
        refusal(Stages::even(4, 5, 1)).contains("is 5, but the layers can be dealt to at most 4")
    );
    assert!(refusal(Stages::even(4, 0, 1)).contains("pp is 0"));
    assert!(refusal(Stages::even(4, u32::MAX, 2)).contains("8589934590"));
    assert!(
        Stages::even(4, 2, 3)
            .unwrap()
            .sizes()
            .eq([0, 1, 1, 1, 1, 0])
    );
}

#[test]
fn caveats_name_what_no_run_has_and_nothing_else() {
    let measured = planner("h100-sxm", 16);
    let estimate = |layout| measured.estimate(&layout).unwrap();
    let plain = estimate(layout(|layout| layout.zero = Zero::Weights));
    let hybrid = estimate(layout(|layout| {
        layout.zero = Zero::Gradients;
        layout.shard_group = Some(8);
    }));
    assert_eq!(measured.caveats(&[plain]).count(), 0);
    let caveats = measured.caveats(&[plain, hybrid, hybrid]);
    assert!(caveats.eq([Caveat::Zero2, Caveat::Hsdp]));
    let caveats = planner("ascend-a3", 16_384).caveats(&[]);
    assert!(caveats.eq([Caveat::Cluster, Caveat::Scale]));
}

#[test]
fn a_verdict_within_the_error_of_the_estimate_says_so_either_way() {
    let mut estimate = Estimate::default();
    estimate.usable_memory = Bytes::from_gib(70);
    for (gib, is_close) in [(66, false), (67, true), (74, true), (75, false)] {
        estimate.memory.weights = Bytes::from_gib(gib);
        assert_eq!(estimate.is_within_error(), is_close, "{gib}");
    }
}

#[test]
fn a_search_with_room_for_everything_sorts_what_the_walk_visits() {
    let (planner, mut all) = (planner("h100-sxm", 16), Vec::new());
    planner.for_each_layout(&Space::untuned(), |estimate| all.push(*estimate));
    all.retain(|estimate| estimate.fits() && !estimate.is_within_error());
    let cost = |estimate: &Estimate| (estimate.time.total().0, estimate.memory.total());
    all.sort_by(|a, b| cost(a).partial_cmp(&cost(b)).unwrap());
    for room in [1, 2, all.len() / 3, all.len(), all.len() + 5] {
        let mut best = vec![Estimate::default(); room];
        let found = planner.search(&Space::untuned(), &mut best).found;
        assert!(best[..found] == all[..room.min(all.len())], "{room}");
    }
    assert_eq!(planner.best(&Space::untuned()), Some(all[0]));
}

#[cfg(feature = "alloc")]
#[test]
fn a_trainer_that_cannot_run_a_layout_says_why_and_offers_another() {
    use shardwright_cost_model::{Obstacle, Trainer};
    let asked_for = layout(|layout| (layout.pp, layout.zero) = (4, Zero::Optimizer));
    let launch = |trainer| planner("h100-sxm", 16).launch(trainer, &asked_for, &Space::untuned());
    let megatron = launch(Trainer::Megatron);
    assert_eq!(megatron.estimate.unwrap().layout, asked_for);
    assert!(megatron.arguments().contains(&"Et*7|(t*8|)*2t*7L".into()));
    assert!(
        megatron
            .shell_lines()
            .concat()
            .contains("'Et*7|(t*8|)*2t*7L'")
    );
    let torchtitan = launch(Trainer::Torchtitan);
    assert!(matches!(
        torchtitan.obstacle,
        Some(Obstacle::Rejected(Rejection::Unsupported { .. }))
    ));
    let offered = torchtitan.estimate.unwrap().layout;
    assert_eq!((offered.pp, offered.zero), (4, Zero::Weights));
}

#[cfg(feature = "det-pipeline")]
#[test]
fn transfers_inside_a_server_share_its_link() {
    let cluster = Preset::named("ascend-a2").unwrap().cluster();
    let shape = shardwright_det_pipeline::Shape::new(2, 4).unwrap();
    for (to, level, sharers) in [(3, 0, 3.0), (4, 1, 1.0)] {
        let (machine, size) = (cluster.machine(), Bytes(1_000_000_000));
        let link = machine.links()[level];
        let expected = link.latency().0 + sharers / link.bandwidth().gb_per_s() / link.efficiency();
        let time = shardwright_cost_model::transfer_time(machine, &shape, 0, to, size);
        crate::assert_near(time.0, expected, 1e-12);
    }
}

#[cfg(feature = "comm-groups")]
#[test]
fn etp_means_the_same_on_both_sides_of_a_conversion() {
    use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism};
    use shardwright_cost_model::Layout;
    let open = Parallelism {
        tp: 4,
        ep: 2,
        ..Parallelism::default()
    };
    let meshes = Meshes::new(16, open, AxisOrder::default());
    assert_eq!(Layout::from(open).meshes(16), meshes);
    let left_out = layout(|layout| (layout.tp, layout.ep) = (4, 2));
    assert_eq!((Parallelism::from(left_out), left_out.etp()), (open, 4));

    let ignored = planner("h100-sxm", 16).estimate(&layout(|layout| layout.etp = Some(3)));
    assert_eq!(ignored.unwrap().meshes().unwrap().degrees().etp, Some(1));
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn every_layer_is_on_the_stage_of_its_chunk(
        pp in 1..5u32,
        vpp in 1..4u32,
        sizes in prop::collection::vec(0..4u32, 12),
    ) {
        let sizes = &sizes[..(pp * vpp) as usize];
        let layers = sizes.iter().sum();
        let listed = Stages::listed(layers, pp, vpp, sizes).unwrap();
        prop_assert!(listed.sizes().eq(sizes.iter().copied()));
        for stages in Stages::even(layers, pp, vpp).into_iter().chain([listed]) {
            prop_assert!(stages.chunks().flatten().eq(0..layers));
            for (chunk, held) in (0..).zip(stages.chunks()) {
                prop_assert!(held.into_iter().all(|layer| stages.stage_of(layer) == chunk % pp));
            }
            prop_assert_eq!(stages.stage_of(layers), pp - 1);
        }
    }

    #[cfg(feature = "comm-groups")]
    #[test]
    fn every_estimate_has_meshes_of_its_own_degrees(case in crate::strategies::cases()) {
        let (estimate, layout) = (case.estimate(), case.layout);
        let meshes = estimate.meshes().unwrap();
        let degrees = meshes.degrees();
        prop_assert_eq!(
            [meshes.world(), meshes.dp(), degrees.tp, degrees.cp, degrees.pp, degrees.ep],
            [case.job.devices, estimate.dp, layout.tp, layout.cp, layout.pp, layout.ep]
        );
        prop_assert_eq!(meshes.shard_group(), layout.shard_group.unwrap_or(estimate.dp * layout.cp));
    }
}
