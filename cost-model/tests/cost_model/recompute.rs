//! Every way to spell recomputation.

use shardwright_cost_model::{
    Module, ModuleLayers, Modules, Recompute, RecomputeKeys, RecomputeMode, Space,
};

#[test]
fn keys_either_contradict_each_other_or_spell_one_value() {
    use RecomputeMode::{Full, None as Nothing, Selective};
    const NO: &str = "refused";
    // For each mode and number of layers: what it comes to with no module, and with the norms.
    let expected = [
        (None, None, ["none", "norm"]),
        (None, Some(0), ["none", "norm"]),
        (None, Some(2), ["2 layers", "norm + 2 layers"]),
        (Some(Nothing), None, ["none", NO]),
        (Some(Nothing), Some(0), ["none", NO]),
        (Some(Nothing), Some(2), [NO, NO]),
        (Some(Selective), None, ["selective", "norm"]),
        (Some(Selective), Some(0), ["selective", "norm"]),
        (
            Some(Selective),
            Some(2),
            ["selective + 2 layers", "norm + 2 layers"],
        ),
        (Some(Full), None, ["full", NO]),
        (Some(Full), Some(0), [NO, NO]),
        (Some(Full), Some(2), ["2 layers", "norm + 2 layers"]),
    ];
    let norms = Modules::NONE.with(Module::Norm);
    let counted = ModuleLayers::default().with(Module::Norm, &[3, 1]).unwrap();
    for (mode, layers, [plain, with_norms]) in expected {
        let keys = RecomputeKeys {
            mode,
            layers,
            ..RecomputeKeys::default()
        };
        for (keys, words) in [
            (keys, plain),
            (
                RecomputeKeys {
                    modules: norms,
                    ..keys
                },
                with_norms,
            ),
            (
                RecomputeKeys {
                    module_layers: counted,
                    ..keys
                },
                with_norms,
            ),
        ] {
            let Ok(value) = Recompute::try_from(keys) else {
                assert_eq!(words, NO, "{keys:?}");
                continue;
            };
            assert_eq!(value.to_string(), words, "{keys:?}");
            assert_eq!(
                value.module_layers(Module::Norm, 1),
                keys.module_layers.on(Module::Norm, 1)
            );
            assert_eq!(RecomputeKeys::from(value).try_into(), Ok(value));
        }
    }
}

#[test]
fn a_space_with_nothing_pinned_is_tuned_and_stands_for_the_default_layout() {
    assert!(Space::default().tune && Space::default().schedule.is_none());
    assert_eq!(Space::default().pinned_layout(), Default::default());
}
