//! Tests of the public API, against an oracle that shares no code with the crate.

mod arithmetic;
mod cluster;
mod conformance;
mod costs;
mod damage;
mod fused;
mod halving;
mod invariance;
mod kit;
mod known_pitfalls;
mod lockstep;
mod oracle;
mod owners;
mod programs;
mod refusals;
mod rooted_and_pairwise;
mod stored;
mod sweep;

use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Config::default()
    }
}

/// The running totals of `counts`.
fn ends(counts: &[u64]) -> Vec<u64> {
    let totals = counts.iter().scan(0, |total, count| {
        *total += count;
        Some(*total)
    });
    totals.collect()
}
