//! `groups`, run as a user runs it.

use std::process::{Command, Output};

use serde_json::{Value, json};

fn groups(line: &str) -> Output {
    Command::new(env!("CARGO_BIN_EXE_shardwright"))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples"))
        .arg("groups")
        .args(line.split_whitespace())
        .output()
        .unwrap()
}

fn text(line: &str) -> String {
    let output = groups(line);
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

fn answer(line: &str) -> Value {
    serde_json::from_str(&text(&format!("{line} --json"))).unwrap()
}

fn levels(answer: &Value, name: &str) -> Value {
    answer["links"][name]
        .as_array()
        .unwrap()
        .iter()
        .map(|link| link["level"].clone())
        .collect()
}

#[test]
fn groups_are_megatrons() {
    let found = answer(
        "--devices 8 --tp 2 --pp 2 --ep 4 --etp 1 --zero 1 --framework megatron --also tp-pp",
    );
    let (alone, replicas) = (
        json!([[0], [1], [2], [3], [4], [5], [6], [7]]),
        json!([[0, 2], [1, 3], [4, 6], [5, 7]]),
    );
    let pipelines = json!([[0, 4], [1, 5], [2, 6], [3, 7]]);
    let expected = json!({
        "tp": [[0, 1], [2, 3], [4, 5], [6, 7]], "cp": alone, "dp": replicas, "pp": pipelines, "dp-cp": replicas,
        "ep": [[0, 1, 2, 3], [4, 5, 6, 7]], "etp": alone, "edp": alone, "embedding": pipelines,
        "tp-pp": [[0, 1, 4, 5], [2, 3, 6, 7]],
    });
    assert_eq!(found["groups"], expected);
    assert_eq!(
        found["buffers"],
        json!({"rank": 0, "communicators": 6, "bytes": 2400u64 << 20, "bytes_without_reuse": 3200u64 << 20})
    );
    let own = answer("--devices 16 --tp 2 --pp 4 --axis-order pp-tp-dp --rank 5");
    assert_eq!(
        (&own["groups"]["pp"], &own["groups"]["embedding"]),
        (&json!([[4, 5, 6, 7]]), &json!([]))
    );
}

#[test]
fn each_group_has_its_own_link() {
    let line = "--devices 12 --tp 3 --cluster ascend-a2";
    assert_eq!(levels(&answer(line), "tp"), json!([0, 0, 1, 0]));
    assert_eq!(answer(line)["links"]["cp"][0], Value::Null);
    let rows = |line: &str| {
        text(line)
            .lines()
            .filter(|row| row.starts_with("tp "))
            .map(str::to_owned)
            .collect::<Vec<_>>()
    };
    assert!(
        matches!(&rows(line)[..], [near, far] if near.contains("in a server") && far.contains("between \
            servers") && far.ends_with("[6-8]"))
    );
    assert_eq!(rows(&format!("{line} --all")).len(), 4);
    assert_eq!(
        levels(&answer("--rank-table rank-table.json --tp 8"), "tp"),
        json!([0, 0])
    );
}

#[test]
fn a_table_that_hccl_refuses_for_its_addresses_is_refused() {
    let devices =
        [0, 1].map(|rank| json!({"device_id": rank, "rank_id": rank, "device_ip": "192.0.2.1"}));
    let table = json!({"status": "completed", "version": "1.0",
        "server_list": [{"server_id": "a", "device": devices}]});
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, table.to_string()).unwrap();
    let output = groups(&format!("--rank-table {}", file.path().display()));
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("192.0.2.1 is repeated"));
}

#[test]
fn an_interleaved_table_places_the_ranks_and_warns() {
    let list = [[1, 3], [0, 2]].map(|ranks| {
        json!({"server_id": ranks[0],
        "device": ranks.map(|rank| json!({"device_id": rank, "rank_id": rank}))})
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        json!({"status": "completed", "version": "1.0", "server_list": list}).to_string(),
    )
    .unwrap();
    for cluster in ["", "--cluster ascend-a2"] {
        let line = format!("--rank-table {} --tp 2 {cluster}", file.path().display());
        assert_eq!(
            (levels(&answer(&line), "tp"), levels(&answer(&line), "dp")),
            (json!([1, 1]), json!([0, 0]))
        );
        assert!(
            String::from_utf8(groups(&line).stderr)
                .unwrap()
                .contains("servers interleave")
        );
    }
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (line, cause) in [
        ("--tp 2", "--devices or --rank-table"),
        (
            "--devices 6 --tp 4",
            "tp 4 × cp 1 × pp 1 = 4 does not divide 6",
        ),
        ("--devices 8 --tp 2 --ep 8", "etp 2 × ep 8"),
        ("--devices 8 --rank 8", "ranks are 0 to 7"),
        ("--devices 8 --pp 2 --axis-order tp-dp", "leaves out pp"),
        ("--devices 8 --axis-order tp-pd", "no axis \"pd\""),
        ("--devices 8 --also sp", "no axis \"sp\""),
        (
            "--devices 8 --rank-table rank-table.json",
            "the rank table has 16",
        ),
        ("--rank-table none.json", "cannot read none.json"),
        ("--devices 4000000000", "at most 16777216"),
    ] {
        let output = groups(line);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.code() == Some(2) && output.stdout.is_empty() && message.contains(cause),
            "{line}: {message}"
        );
    }
}
