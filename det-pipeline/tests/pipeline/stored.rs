//! Serialisation, and a schedule stored by version 1 of the format.

use serde_json::{Value, from_value, json, to_value};
use shardwright_det_pipeline::{
    Access, DType, FusedListing, Job, LoweredListing, Op, Partition, Reduction, ScheduleListing,
    Shape,
};

fn job() -> Job<'static> {
    let mean = Reduction::new(DType::Bf16, Op::Mean)
        .unwrap()
        .accumulate_in_f32()
        .unwrap();
    Job::reduce_scatter(
        Shape::from_ends(&[1, 3]).unwrap(),
        mean,
        Partition::even(4, 3).unwrap(),
    )
}

#[test]
fn listings_round_trip() {
    let lowered = job().lower().unwrap().list();
    assert_eq!(
        from_value::<LoweredListing>(to_value(&lowered).unwrap()).unwrap(),
        lowered
    );
    let shared = job().schedule(Access::ScratchOnly).unwrap().list();
    assert_eq!(
        from_value::<ScheduleListing>(to_value(&shared).unwrap()).unwrap(),
        shared
    );
}

#[test]
fn invalid_values_are_refused() {
    let changes: [(&str, Value, &str); 8] = [
        (
            "/ranks/0/stages/0/0/after",
            json!([32]),
            "there is no stream 32",
        ),
        ("/version", json!(2), "version 2, and only version 1"),
        ("/job/server_ends", json!([1, 1]), "server 1 has no device"),
        ("/job/order", json!("hccl"), "needs equal servers"),
        ("/job/elements", json!(5), "count_ends do not fit"),
        ("/job/count_ends", json!(null), "count_ends do not fit"),
        ("/job/reduction/dtype", json!("i8"), "has no mean"),
        (
            "/job/reduction/partial_dtype",
            json!("f64"),
            "cannot be accumulated",
        ),
    ];
    for (path, value, message) in changes {
        let mut stored = to_value(job().lower().unwrap().list()).unwrap();
        *stored.pointer_mut(path).unwrap() = value;
        let error = from_value::<LoweredListing>(stored)
            .unwrap_err()
            .to_string();
        assert!(error.contains(message), "{path}: {error}");
    }
}

#[test]
fn schedules_of_version_1_still_open_and_verify() {
    let lowered: LoweredListing =
        serde_json::from_str(include_str!("../stored/lowered-v1.json")).unwrap();
    assert_eq!(lowered.job().reduction(), job().reduction());
    lowered.verify().unwrap();
    let all_to_all: LoweredListing =
        serde_json::from_str(include_str!("../stored/all-to-all-v1.json")).unwrap();
    all_to_all.verify().unwrap();
    let fused: FusedListing =
        serde_json::from_str(include_str!("../stored/fused-v1.json")).unwrap();
    fused.verify().unwrap();
    for stored in [
        include_str!("../stored/shared-v1.json"),
        include_str!("../stored/staged-v1.json"),
    ] {
        serde_json::from_str::<ScheduleListing>(stored)
            .unwrap()
            .verify()
            .unwrap();
    }
}
