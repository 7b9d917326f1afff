//! The price of identical bits, against the schedules themselves.

use shardwright_cost_model::volume::Volume;
use shardwright_cost_model::{Determinism, Job, Zero};
use shardwright_det_pipeline::{self as pipeline, DType, Form, Partition, Reduction, Shape};

use crate::models::{llama_70b, on_h100};
use crate::{assert_near, changed, layout};

fn mode(wide: bool, micro_batch_leaves: bool) -> Determinism {
    changed(Determinism::default(), |mode| {
        mode.wide = wide;
        mode.micro_batch_leaves = micro_batch_leaves;
    })
}

/// The most that any rank's lowered schedule sends inside its server, and out of it.
fn scheduled(servers: u32, per_server: u32, leaves: u32, wide: bool, elements: u64) -> [f64; 2] {
    let (ranks, sum) = (servers * per_server, Reduction::sum(DType::Bf16));
    let sum = if wide {
        sum.accumulate_in_f32().unwrap()
    } else {
        sum
    };
    let job = pipeline::Job::all_reduce(Shape::new(servers, per_server).unwrap(), sum, elements);
    let job = job
        .with_leaves(Partition::even((ranks * leaves).into(), ranks).unwrap())
        .with_form(Form::Pipelined);
    let lowered = job.lower().unwrap();
    let traffic = (0..ranks).map(|rank| lowered.rank(rank).unwrap().traffic());
    traffic.fold([0.0; 2], |most, own| {
        [
            most[0].max(own.within_server_bytes as f64),
            most[1].max(own.between_servers_bytes as f64),
        ]
    })
}

#[test]
fn traffic_matches_the_schedules() {
    for (servers, per_server) in
        (1..=4).flat_map(|servers| (1..=8).map(move |devices| (servers, devices)))
    {
        for (leaves, wide) in [(1, false), (1, true), (3, false), (4, true), (5, true)] {
            let elements = u64::from(servers * per_server) << 14;
            let ours = mode(wide, true)
                .all_reduce_traffic(servers, per_server, leaves, Volume(2.0 * elements as f64))
                .unwrap();
            let case = (servers, per_server, leaves, wide);
            for (ours, real) in [ours.within_server.0, ours.between_servers.0]
                .into_iter()
                .zip(scheduled(servers, per_server, leaves, wide, elements))
            {
                assert!(
                    (ours - real).abs() <= 1e-9 * real,
                    "{case:?}: {ours} against {real}"
                );
            }
        }
    }
    assert_eq!(
        mode(false, false).all_reduce_traffic(0, 8, 1, Volume(1.0)),
        None
    );
}

#[test]
fn wide_partial_sums_double_their_bytes() {
    let between = |wide| {
        mode(wide, false)
            .all_reduce_traffic(2, 2, 1, Volume(1024.0))
            .unwrap()
            .between_servers
            .0
    };
    // A quarter of the buffer leaves as partial sums, and a quarter as finished, narrow results.
    assert_eq!(
        (between(false), between(true)),
        (256.0 + 256.0, 512.0 + 256.0)
    );
}

#[test]
fn an_estimate_pays_for_ragged_runs_and_for_holding_partial_sums() {
    let estimate = |determinism, global_batch| {
        let job = changed(Job::bf16(64, 4096, global_batch), |job| {
            job.determinism = determinism;
            job.overlap = false;
        });
        on_h100(llama_70b(), job)
            .estimate(&layout(|l| (l.tp, l.zero) = (8, Zero::Optimizer)))
            .unwrap()
    };
    let (vendor, by_rank) = (estimate(None, 56), estimate(Some(mode(false, false)), 56));
    assert!(by_rank.time.dp > vendor.time.dp && by_rank.memory == vendor.memory);
    let [seven, eight] = [56, 64].map(|batch| estimate(Some(mode(false, true)), batch));
    assert_near(eight.time.dp.0, by_rank.time.dp.0, 1e-9);
    assert!(seven.time.dp.0 > 2.0 * eight.time.dp.0);
    assert_eq!(
        eight.memory.buffers.0 - vendor.memory.buffers.0,
        3 * vendor.memory.gradients.0
    );
}

#[test]
fn a_reduce_scatter_among_many_servers_is_priced_by_halving() {
    let dp_seconds = |determinism| {
        let job = changed(Job::bf16(8192, 4096, 1024), |job| {
            job.determinism = determinism;
            job.overlap = false;
        });
        let estimate =
            on_h100(llama_70b(), job).estimate(&layout(|l| (l.tp, l.zero) = (8, Zero::Optimizer)));
        estimate.unwrap().time.dp.0
    };
    let ratio = dp_seconds(Some(mode(false, false))) / dp_seconds(None);
    assert!((1.0..1.05).contains(&ratio), "{ratio}");
}

#[test]
fn many_servers_that_are_no_power_of_two_fold_and_halve_too() {
    let dp_seconds = |servers: u32| {
        let job = changed(Job::bf16(8 * servers, 4096, servers), |job| {
            job.determinism = Some(mode(false, false));
            job.overlap = false;
        });
        let estimate = on_h100(llama_70b(), job).estimate(&layout(|l| l.tp = 8));
        estimate.unwrap().time.dp.0
    };
    // Folding doubles the bytes. A round for each of so many servers would take far longer.
    let ratio = dp_seconds(6144) / dp_seconds(4096);
    assert!((1.5..2.1).contains(&ratio), "{ratio}");
}
