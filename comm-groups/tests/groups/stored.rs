//! The `serde` feature.

use serde_json::{from_str, to_string};
use shardwright_comm_groups::{ExpansionMode, Meshes, Platform};

const STORED: &str =
    r#"{"world":8,"degrees":{"tp":2,"cp":1,"pp":2,"ep":2,"etp":1},"order":"tp-ep-dp-pp"}"#;

#[test]
fn stored_meshes_open_and_round_trip() {
    let meshes: Meshes = from_str(STORED).unwrap();
    assert_eq!((meshes.world(), meshes.dp(), meshes.edp()), (8, 2, 2));
    for meshes in [meshes, meshes.with_shard_group(1).unwrap()] {
        assert_eq!(
            from_str::<Meshes>(&to_string(&meshes).unwrap()).unwrap(),
            meshes
        );
    }
    assert_eq!(
        to_string(&meshes.family("dp").unwrap()).unwrap(),
        "[[0,2],[1,3],[4,6],[5,7]]"
    );
    let pair: (Platform, ExpansionMode) = from_str(r#"["950","aiv-only"]"#).unwrap();
    assert_eq!(pair, (Platform::Ascend950, ExpansionMode::AivOnly));
}

#[test]
fn invalid_meshes_are_refused() {
    for (from, to, cause) in [
        (":8", ":6", "does not divide 6"),
        ("tp-ep", "tp", "leaves out ep"),
        ("tp-ep", "tp-tp", "named twice"),
        ("\"cp\":1", "\"cp\":0", "at least 1"),
        ("\"cp\"", "\"sp\"", "unknown field"),
    ] {
        let error = from_str::<Meshes>(&STORED.replace(from, to))
            .unwrap_err()
            .to_string();
        assert!(error.contains(cause), "{error}");
    }
}
