//! Serialised forms round-trip, and invalid ones are refused.

use proptest::prelude::*;
use serde_json::{from_value, json, to_value};
use shardwright_cost_model::volume::LayerSpec;
use shardwright_cost_model::{Layout, Model, Profile, Space};

use crate::models::llama_70b;

fn round_trip<T: serde::Serialize + serde::de::DeserializeOwned>(value: &T) -> T {
    serde_json::from_str(&serde_json::to_string(value).unwrap()).unwrap()
}

proptest! {
    #![proptest_config(crate::seeded(50))]

    #[test]
    fn values_round_trip(case in crate::strategies::recipes()) {
        let values = (case.model, case.job, case.profile, case.estimate(), Space::default(),
            LayerSpec::dense(8, 8, 2, 8));
        prop_assert_eq!(round_trip(&values), values);
    }
}

#[test]
fn invalid_values_are_refused() {
    let mut model = to_value(llama_70b()).unwrap();
    assert!(from_value::<Model>(model.clone()).is_ok());
    model["kv_heads"] = json!(7);
    assert!(from_value::<Model>(model).is_err());
    let profile =
        |constants| from_value::<Profile>(json!({"framework": "default", "constants": constants}));
    assert_eq!(profile(json!({})).unwrap(), Profile::default());
    assert!(
        profile(json!({"usable_memory": 2.0})).is_err() && profile(json!({"luck": 1.0})).is_err()
    );
    assert!(
        from_value::<Layout>(json!({"zero": "4"})).is_err()
            && from_value::<Layout>(json!({"dp": 2})).is_err()
    );
}
