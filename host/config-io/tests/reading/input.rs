//! Text that is no file of any kind.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_config_io::{ClusterConfig, ModelConfig, parse_profile, parse_runs};

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn noise_is_no_config(text in r#"(\{|\}|\[|\]|"model_type"|cluster|:|=|,|;|\n|1e999|é|NaN){0,20}"#) {
        prop_assert!(ModelConfig::parse(&text, "noise").is_err() && ClusterConfig::parse(&text, "noise").is_err());
        prop_assert!(parse_profile(&text, "noise").is_err());
        prop_assert!(parse_runs(&text, "noise").into_iter().flatten().all(|row| row.run.is_err()));
    }
}
