//! Tests of the public API.

mod calibration;
mod carrying_out;
mod conformance;
mod deterministic;
mod divisibility;
mod fitted_form;
#[cfg(feature = "alloc")]
mod launching;
mod models;
mod physics;
mod properties;
mod recipes;
mod recompute;
mod rules;
mod search;
mod serving;
#[cfg(feature = "alloc")]
mod serving_flags;
#[cfg(feature = "serde")]
mod stored;
mod strategies;

use shardwright_cost_model::{Layout, Recompute};

const PLAIN_RECOMPUTES: &[Recompute] = &[Recompute::None, Recompute::Selective, Recompute::Full];

fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}

fn changed<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

fn layout(change: impl FnOnce(&mut Layout)) -> Layout {
    changed(Layout::default(), change)
}

#[track_caller]
fn assert_near(ours: f64, expected: f64, tolerance: f64) {
    assert!(
        (ours - expected).abs() <= tolerance * expected.abs(),
        "{ours} is not within {tolerance} of {expected}"
    );
}
