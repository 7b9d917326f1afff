//! The declarations against figures measured with a C++ compiler.

#[path = "../examples/describe_abi.rs"]
mod describe_abi;

use std::path::PathBuf;

use hccl_sys::{HcclCommConfig, HcclResult};
use serde_json::{Value, json};

fn vectors() -> Value {
    let folder = std::env::var_os("SHARDWRIGHT_VECTORS").map_or_else(
        || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/vectors"),
        PathBuf::from,
    );
    serde_json::from_slice(&std::fs::read(folder.join("hccl_abi.json")).unwrap()).unwrap()
}

#[test]
fn conformance_declarations() {
    let (ours, theirs) = (describe_abi::describe(), vectors());
    for kind in ["enums", "constants", "typedefs", "structs"] {
        assert!(!theirs[kind].as_object().unwrap().is_empty());
        for (name, expected) in theirs[kind].as_object().unwrap() {
            assert_eq!(&ours[kind][name], expected, "{name}");
        }
    }
    for function in theirs["functions"].as_array().unwrap() {
        let name = function["name"].as_str().unwrap();
        let params: Vec<_> = function["params"]
            .as_array()
            .unwrap()
            .iter()
            .map(|param| &param[0])
            .collect();
        assert_eq!(
            ours["functions"][name],
            json!({"returns": function["returns"], "params": params}),
            "{name}"
        );
    }
}

#[test]
fn conformance_config_serves_every_release() {
    let (ours, theirs) = (describe_abi::describe(), vectors());
    let layout = &ours["structs"]["HcclCommConfig"];
    let releases = theirs["config_versions"].as_array().unwrap();
    for release in releases
        .iter()
        .filter(|release| release["size"].as_u64() <= layout["size"].as_u64())
    {
        assert!(
            layout["fields"]
                .as_array()
                .unwrap()
                .contains(&release["last_field"]),
            "{}",
            release["headers"]
        );
        let mut defaults = ours["config"]["defaults"].clone();
        if release["defaults"]["hcclBufferSize"] == 200 {
            let old = HcclCommConfig::new(4);
            (defaults["hcclBufferSize"], defaults["hcclDeterministic"]) =
                (json!(old.hcclBufferSize), json!(old.hcclDeterministic));
        }
        for (field, expected) in release["defaults"].as_object().unwrap() {
            assert_eq!(
                &defaults[field], expected,
                "{field} of {}",
                release["headers"]
            );
        }
        if release["size"] == layout["size"] {
            assert_eq!(ours["config"]["prefix_hex"], release["prefix_hex"]);
        }
    }
}

#[test]
fn unknown_codes_are_representable() {
    assert_eq!(
        (HcclResult(9).name(), HcclResult(1041).name()),
        (Some("HCCL_E_TIMEOUT"), None)
    );
}

#[cfg(feature = "serde")]
#[test]
fn root_info_round_trips_and_other_lengths_are_refused() {
    use hccl_sys::HcclRootInfo;
    let bytes = |len: usize| (0..len).map(|at| at as u8).collect::<Vec<_>>();
    let read = |len| serde_json::from_value::<HcclRootInfo>(json!(bytes(len)));
    assert_eq!(json!(read(4108).unwrap()), json!(bytes(4108)));
    assert!(
        [0, 4107, 4109, 5000]
            .into_iter()
            .all(|len| read(len).is_err())
    );
    assert_eq!(
        serde_json::from_value::<HcclResult>(json!(HcclResult(1041))).unwrap(),
        HcclResult(1041)
    );
}
