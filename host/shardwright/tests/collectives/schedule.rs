//! `schedule`.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use crate::{json_lines, refused, run};

fn schedule(flags: &str) -> Value {
    json_lines(Path::new("."), &format!("schedule {flags}")).remove(0)
}

#[test]
fn json_has_the_tree_and_the_verdict() {
    let six = "--servers 2 --per-server 3 --elements 100k";
    let canonical = schedule(&format!("all-reduce {six} --verify"));
    assert_eq!(
        (&canonical["version"], &canonical["verified"]),
        (&json!(1), &json!(true))
    );
    assert_eq!(canonical["tree"], "(((0+1)+(2+3))+(4+5))");
    assert_eq!(canonical["ranks"].as_array().unwrap().len(), 6);

    let hccl = schedule(&format!(
        "reduce-scatter {six} --order hccl --rank 4 --scratch 4KiB"
    ));
    assert_eq!(
        (&hccl["tree"], &hccl["verified"]),
        (&json!("(((0+1)+2)+((3+4)+5))"), &json!(false))
    );
    assert_eq!(
        (&hccl["ranks"][0]["rank"], &hccl["ranks"][1]),
        (&json!(4), &Value::Null)
    );
    assert!((1..=4096).contains(&hccl["scratch_bytes"].as_u64().unwrap()));
    for flags in [
        "all-gather --transport staged",
        "broadcast --root 5 --transport shared",
        "all-reduce --leaves 24",
    ] {
        assert_eq!(
            schedule(&format!("{flags} {six} --verify"))["verified"],
            true
        );
    }
}

#[test]
fn the_table_shows_each_step() {
    let (status, table, _) = run(
        Path::new("."),
        "schedule all-reduce --ranks 2 --elements 4 --op mean --verify",
    );
    assert_eq!(status, 0);
    for expected in [
        "tree: (0+1)",
        "input:f32[0..4] to rank 1",
        "output:f32[0..4] = scratch:f32[0..4] / 2",
        "verified",
    ] {
        assert!(table.contains(expected), "{table}");
    }
}

#[test]
fn a_stored_schedule_is_verified_again_and_a_damaged_one_is_a_negative_answer() {
    let folder = tempfile::tempdir().unwrap();
    for transport in ["messages", "fused", "shared"] {
        let mut stored = schedule(&format!(
            "all-reduce --servers 2 --per-server 2 --elements 8 --transport {transport}"
        ));
        let check = |stored: &Value| {
            std::fs::write(folder.path().join("s.json"), stored.to_string()).unwrap();
            run(folder.path(), "schedule --load s.json --verify")
        };
        assert_eq!(check(&stored).0, 0);
        stored["ranks"][1]["stages"][1]
            .as_array_mut()
            .unwrap()
            .clear();
        let (status, table, _) = check(&stored);
        assert!(status == 1 && table.contains("unsound: rank "), "{table}");
        stored["version"] = json!(9);
        check(&stored);
        refused(folder.path(), "schedule --load s.json", "version 9");
    }
}

#[test]
fn a_proof_under_operator_retry_finds_the_batch_that_deadlocks() {
    let line =
        "schedule all-reduce --servers 2 --per-server 2 --elements 256Ki --verify --queueing";
    let status = |queueing| run(Path::new("."), &format!("{line} {queueing}")).0;
    assert_eq!(
        ["collectives", "by-distance", "one-batch"].map(status),
        [0, 0, 1]
    );
}

#[test]
fn a_trace_has_a_lane_for_each_stream_and_follows_the_links() {
    let folder = tempfile::tempdir().unwrap();
    let end_on = |cluster: &str| {
        let flags =
            format!("--servers 3 --per-server 4 --elements 64M --trace t.json --cluster {cluster}");
        json_lines(folder.path(), &format!("schedule all-reduce {flags}"));
        let trace: Value =
            serde_json::from_slice(&std::fs::read(folder.path().join("t.json")).unwrap()).unwrap();
        let mut lanes = BTreeMap::new();
        for event in trace["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["ph"] == "X")
        {
            let (start, lane) = (
                event["ts"].as_f64().unwrap(),
                (event["pid"].as_u64(), event["tid"].as_u64()),
            );
            let busy_until = lanes.insert(lane, start + event["dur"].as_f64().unwrap());
            assert!(busy_until.unwrap_or(0.0) <= start + 1e-6, "{event}");
        }
        assert_eq!(lanes.len(), 12 * 3);
        lanes.into_values().fold(0.0, f64::max)
    };
    assert!(end_on("h100-sxm") < end_on("v100") / 1.5);
}

#[test]
fn bad_input_is_refused() {
    for (flags, cause) in [
        (
            "--ranks 4 --elements 9 --rank 4",
            "there is no rank 4 in a job of 4",
        ),
        (
            "--ranks 4 --elements 9 --scratch 3",
            "a scratch of 3 bytes is too small",
        ),
        ("--ranks 4 --elements 18446744073709551615", "overflows"),
        ("--ranks 4 --elements 9 --cluster ascend-a4", "ascend-a"),
        (
            "--ranks 4 --elements 9 --trace missing/t.json",
            "missing/t.json",
        ),
        (
            "--servers 4096 --per-server 8 --elements 1G --verify",
            "need all 32768 ranks",
        ),
        (
            "--servers 4096 --per-server 8 --elements 1G --json",
            "--rank",
        ),
    ] {
        refused(
            Path::new("."),
            &format!("schedule all-reduce {flags}"),
            cause,
        );
    }
}
