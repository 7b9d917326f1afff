//! Serialised forms round-trip, and invalid ones are refused.

use serde_json::{from_str, from_value, json, to_value};
use shardwright_topology::{Cluster, Group, Levels, Mesh, Preset, Rank};

#[test]
fn values_round_trip() {
    for preset in Preset::all() {
        let cluster = preset.cluster().or_devices(12).unwrap();
        assert_eq!(
            from_value::<Cluster>(to_value(cluster).unwrap()).unwrap(),
            cluster
        );
    }
    let whole = Mesh::new(&[("pp", 2), ("dp", 3), ("ep", 2), ("tp", 4)]).unwrap();
    let mesh = whole
        .submesh(&["pp", "dp", "tp"], Rank(5))
        .unwrap()
        .flatten(&["pp", "tp"], "model")
        .unwrap();
    assert_eq!(from_value::<Mesh>(to_value(mesh).unwrap()).unwrap(), mesh);
    assert_eq!(
        from_value::<Group>(to_value(mesh.members()).unwrap()).unwrap(),
        mesh.members()
    );
}

#[test]
fn a_stored_mesh_still_opens() {
    let stored = r#"{"first":0,"axes":[{"name":"tp","size":4,"stride":1},{"name":"dp","size":2,"stride":4}]}"#;
    assert_eq!(
        from_str::<Mesh>(stored).unwrap(),
        Mesh::new(&[("dp", 2), ("tp", 4)]).unwrap()
    );
}

#[test]
fn invalid_values_are_refused() {
    let axis = |size: u32, stride: u32| json!({"name": "a", "size": size, "stride": stride});
    for (first, axes) in [
        (0, vec![axis(0, 1)]),
        (0, vec![axis(4, 1), axis(2, 3)]),
        (u32::MAX, vec![axis(2, 1)]),
    ] {
        assert!(from_value::<Mesh>(json!({"first": first, "axes": axes})).is_err());
    }
    assert!(from_str::<Group>(r#"{"first":0,"axes":[{"size":2,"stride":0}]}"#).is_err());
    assert!(from_str::<Levels>("[null, 8]").is_err());
    let good = to_value(Preset::all()[0].cluster()).unwrap();
    for (path, bad) in [
        ("/devices", json!(0)),
        ("/device/memory", json!(0)),
        ("/device/peak", json!(-1)),
        ("/device/matmul_efficiency", json!(1.5)),
        ("/machine/levels", json!([8])),
        ("/machine/links/0/bandwidth", json!(0)),
        ("/machine/links/1/latency", json!(-1)),
        ("/machine/host_link/overlap", json!(0)),
    ] {
        let mut damaged = good.clone();
        *damaged.pointer_mut(path).unwrap() = bad;
        assert!(from_value::<Cluster>(damaged).is_err(), "{path}");
    }
}
