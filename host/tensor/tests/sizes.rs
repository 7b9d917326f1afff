//! Sizes, against arithmetic that cannot overflow.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_tensor::{Dtype, TensorInfo};

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_tensor_has_its_exact_size_or_is_refused(
        (dtype, bits) in prop::sample::select(&[(Dtype::F4, 4), (Dtype::F6E2M3, 6), (Dtype::Bf16, 16),
            (Dtype::F64, 64)][..]),
        shape in prop::collection::vec(prop_oneof![1..9u64, 1 << 31..1u64 << 33], 0..4),
    ) {
        let all_bits = shape.iter().fold(bits, |product: u128, &len| product * u128::from(len));
        let bytes = TensorInfo::new("t", dtype, &shape).map(|info| u128::from(info.bytes()));
        match bytes {
            Ok(bytes) => prop_assert_eq!(8 * bytes, all_bits),
            Err(_) => prop_assert!(all_bits % 8 != 0 || all_bits > u64::MAX.into()),
        }
    }
}
