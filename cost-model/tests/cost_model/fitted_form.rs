//! The built-in profiles were fitted to these very formulas, and the runs are not in the repository.
//! So a change that moves these sums must refit them (see CONTRIBUTING.md), and then update the sums.

use shardwright_cost_model::{Architecture, Experts, Job, Latent, Model, Planner, Profile, Space};
use shardwright_topology::Preset;

use crate::{assert_near, changed};

/// Seconds and GiB, added over all layouts.
fn sums(architecture: Architecture, cluster: &str) -> [f64; 2] {
    let (model, cluster) = (
        Model::new(architecture).unwrap(),
        Preset::named(cluster).unwrap().cluster(),
    );
    let planner = Planner::new(
        &model,
        &cluster,
        &Job::bf16(32, 4096, 64),
        &Profile::textbook(),
    )
    .unwrap();
    let mut sums = [0.0; 2];
    planner.for_each_layout(&Space::untuned(), |estimate| {
        sums = [
            sums[0] + estimate.time.total().0,
            sums[1] + estimate.memory.total().gib(),
        ];
    });
    sums
}

#[test]
fn the_formulas_are_those_that_the_profiles_were_fitted_to() {
    let dense = Architecture::dense(12, 2048, 16, 5632, 32_000);
    let mixture = changed(dense, |sizes| {
        sizes.experts = Some(changed(Experts::routed(16, 2, 1024), |experts| {
            experts.shared_width = 1024
        }));
        sizes.latent = Some(Latent {
            q_rank: Some(512),
            kv_rank: 256,
            rope_dim: 32,
            value_dim: 128,
        });
    });
    let found = [
        sums(changed(dense, |sizes| sizes.kv_heads = 4), "h100-sxm"),
        sums(mixture, "ascend-a2"),
    ];
    let expected = [
        [1842.5907372002591, 17875.378816563636],
        [69521.40856111098, 351004.33891267516],
    ];
    for (found, expected) in found.as_flattened().iter().zip(expected.as_flattened()) {
        assert_near(*found, *expected, 1e-9);
    }
}
