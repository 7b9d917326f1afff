//! The commands as a program calls them.

mod collectives;
mod planning;

use serde::de::DeserializeOwned;
use serde_json::Value;
use shardwright_commands::from_keywords;

#[track_caller]
fn request<T: DeserializeOwned>(keywords: Value) -> T {
    from_keywords(&keywords).unwrap()
}

fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}
