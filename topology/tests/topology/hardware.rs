//! Levels, factors, units and presets.

use std::num::NonZeroU32;

use proptest::prelude::*;
use shardwright_topology::{
    Bandwidth, Bytes, Elements, Figure, FlopRate, Flops, HostLink, HostLinkSettings, LevelError,
    Levels, Link, Machine, Preset, Provenance, Seconds, factor,
};

proptest! {
    #![proptest_config(crate::seeded())]


    #[test]
    fn factors_match_trial_division(n in 1u32..5000) {
        let positive = NonZeroU32::new(n).unwrap();
        prop_assert!(factor::divisors(positive, ..).eq((1..=n).filter(|d| n % d == 0)));
        prop_assert_eq!(factor::primes(positive).product::<u32>(), n);
        prop_assert!(factor::primes(positive).all(|prime| (2..prime).all(|d| prime % d != 0)));
    }
}

#[test]
fn the_largest_numbers_factor() {
    assert!(factor::primes(NonZeroU32::MAX).eq([3, 5, 17, 257, 65_537]));
    assert!(factor::primes(NonZeroU32::new(4_294_967_291).unwrap()).eq([4_294_967_291]));
    assert_eq!(factor::divisors(NonZeroU32::MAX, ..).count(), 32);
}

#[test]
fn bad_levels_are_refused() {
    assert!(matches!(
        Levels::new(&[]),
        Err(LevelError::LevelCount { .. })
    ));
    assert!(matches!(
        Levels::new(&[Some(2); 7]),
        Err(LevelError::LevelCount { .. })
    ));
    assert!(matches!(
        Levels::new(&[Some(0)]),
        Err(LevelError::Zero { .. })
    ));
    assert!(matches!(
        Levels::new(&[None, Some(2)]),
        Err(LevelError::InnerUnlimited { .. })
    ));
    assert_eq!(
        Levels::new(&[Some(1 << 16); 2]),
        Err(LevelError::TooManyDevices)
    );
    let levels = Levels::new(&[Some(8), Some(2)]).unwrap();
    assert_eq!(
        levels.top_level(17).unwrap_err().to_string(),
        "17 devices do not fit in a machine of 16"
    );
    assert!(Machine::new(levels, &[]).is_err());
}

#[test]
fn figures_must_be_finite() {
    let bandwidth = Bandwidth::from_gb_per_s(2.0).unwrap();
    for bad in [f64::NAN, f64::INFINITY, -1.0] {
        let mut settings = HostLinkSettings::default();
        settings.gib_per_s = Some(bad);
        settings.sustained_tflops = Some(1.0);
        assert!(HostLink::new(settings).is_err());
        assert!(Bandwidth::from_gb_per_s(bad).is_err() && FlopRate::from_tflops(bad).is_err());
        assert!(Link::new(bandwidth, Seconds(bad)).is_err());
    }
}

#[test]
fn units_convert() {
    assert_eq!(
        Bandwidth::from_gb_per_s(2.0)
            .unwrap()
            .time_for(Bytes(1_000_000_000)),
        Seconds(0.5)
    );
    assert_eq!(
        FlopRate::from_tflops(4.0).unwrap().time_for(Flops(1e12)),
        Seconds(0.25)
    );
    assert_eq!(Elements(3).bytes(Bytes(2)), Some(Bytes(6)));
    assert_eq!(Elements(u64::MAX).bytes(Bytes(2)), None);
    let shown = [0, 1023, 1536, 3 << 30, u64::MAX].map(|size| Bytes(size).to_string());
    assert_eq!(
        shown,
        ["0 B", "1023 B", "1.50 KiB", "3.00 GiB", "16.00 EiB"]
    );
}

#[test]
fn a_cluster_keeps_its_first_device_count() {
    let open = Preset::named("ascend-a3").unwrap().cluster();
    assert_eq!(open.devices(), None);
    assert_eq!(
        open.or_devices(13)
            .unwrap()
            .or_devices(64)
            .unwrap()
            .devices(),
        Some(13)
    );
    assert!(open.or_devices(0).is_err());
}

#[test]
fn presets_hold_the_published_figures_and_say_what_is_guessed() {
    let h100 = Preset::named("h100-sxm").unwrap();
    let device = *h100.cluster().device();
    assert_eq!(
        (device.memory().gib(), device.peak().tflops()),
        (80.0, 989.0)
    );
    assert_eq!(
        h100.provenance(Figure::MatmulEfficiency),
        Provenance::Measured
    );
    let a2 = Preset::named("ascend-a2").unwrap();
    assert_eq!(a2.provenance(Figure::Peak), Provenance::SecondHand);
    assert_eq!(a2.provenance(Figure::MemoryBandwidth), Provenance::Assumed);
    assert!(Preset::named("A2").is_err());
    assert_eq!(Machine::reference("3"), Machine::reference("A3"));
}
