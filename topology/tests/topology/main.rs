//! Tests of the public API.

mod conformance;
mod hardware;
mod meshes;
#[cfg(feature = "serde")]
mod stored;

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}
