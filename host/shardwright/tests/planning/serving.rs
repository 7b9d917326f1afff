//! `serving`, and the deployments that it saves.

use std::fs;

use serde_json::json;

use crate::{number, shardwright};

const ESTIMATE: &str = "serving estimate llama-3-8b.json --cluster h100-sxm";
const PLAN: &str = "serving plan llama-3-70b.json --cluster h100-sxm --devices 16 --input-len 2000 --output-len 300";

#[test]
fn a_saved_plan_gives_the_same_estimate_and_its_groups() {
    let folder = tempfile::tempdir().unwrap();
    let [saved, page] = ["deployment.json", "plan.html"].map(|name| folder.path().join(name));
    let line = format!("{PLAN} --max-tpot-ms 30 --prefill-tp 4 --json --output");
    let plan = shardwright(&line, &[&saved, &"--html", &page]).json(0);
    let best = &plan["deployments"][0];
    assert!(number(&best["tpot_ms"]) <= 30.0 && best["rejected"].is_null());
    assert!(
        plan["launch"]["prefill"]["arguments"].is_array()
            && plan["launch"]["decode"]["arguments"].is_array()
    );
    assert!(fs::read_to_string(page).unwrap().contains("<svg"));

    let again = shardwright("serving estimate --json --layout", &[&saved]).json(0);
    for key in ["tpot_ms", "ttft_ms", "kv_tokens", "tp", "prefill_workers"] {
        assert_eq!(again[key], best[key], "{key}");
    }
    let groups = shardwright("groups --pool prefill --json --layout", &[&saved]).json(0);
    assert_eq!(groups["groups"]["tp"][0], json!([0, 1, 2, 3]));
    shardwright("estimate --layout", &[&saved]).assert_refused("deployment");
}

#[test]
fn negative_answers_and_bad_input_have_their_statuses() {
    assert_eq!(
        shardwright(&format!("{PLAN} --max-tpot-ms 1 --json"), &[]).json(1)["deployments"],
        json!([])
    );
    let uneven = shardwright(&format!("{ESTIMATE} --tp 3 --json"), &[]).json(0);
    assert!(uneven["rejected"].is_string());
    shardwright(&format!("{ESTIMATE} --tp 0"), &[]).assert_refused("tp");
    shardwright(&format!("{ESTIMATE} --input-len 100"), &[]).assert_refused("output");
    shardwright(&format!("{ESTIMATE} --tp 2 --workers 2 --devices 6"), &[]).assert_refused("6");
}

#[test]
fn a_profile_fitted_to_a_table_comes_nearer_to_it() {
    let folder = tempfile::tempdir().unwrap();
    let [table, profile] = ["runs.csv", "ours.toml"].map(|name| folder.path().join(name));
    let model = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../examples/llama-3-8b.json"
    );
    let write = |degree: &str| {
        let header = format!(
            "model,hardware,engine,{degree},load,input_len,output_len,concurrency,tpot_ms\n"
        );
        let rows = [(1, 14), (2, 11), (4, 10)]
            .map(|(tp, ms)| format!("{model},h100-sxm,vllm,{tp},closed,500,100,4,{ms}\n"));
        fs::write(&table, header + &rows.concat()).unwrap();
    };
    write("tp");
    shardwright("calibrate --json", &[&table, &"--output", &profile]).json(0);
    let before = shardwright("serving estimate --runs", &[&table]).json_lines(0);
    let after =
        shardwright("serving estimate --runs", &[&table, &"--profile", &profile]).json_lines(0);
    let [before, after] = [before, after].map(|lines| (number(&lines[1]["tpot_ms"]) - 11.0).abs());
    assert!(after < before / 2.0, "{before} and {after}");

    write("max_num_seq");
    shardwright("serving calibrate", &[&table, &"--output", &profile])
        .assert_refused("max_num_seqs");
}
