//! `--output` and `--layout`.

use std::fs;

use serde_json::json;

use crate::Scratch;

const MIXTRAL: &str =
    "examples/mixtral-8x7b.json --cluster h100-sxm --devices 48 --global-batch 192";
const FLAGS: &str = "--tp 2 --pp 2 --ep 4 --etp 1 --zero 3 --shard-group 4";

fn with_layout() -> Scratch {
    let scratch = Scratch::new();
    scratch.text(&format!("estimate {MIXTRAL} {FLAGS} --output saved.json"));
    scratch
}

#[test]
fn a_saved_plan_estimates_as_its_first_layout() {
    let scratch = Scratch::new();
    let job = "examples/qwen2.5-7b.json --cluster examples/cluster.toml --framework nanotron";
    let plan = scratch.json(&format!(
        "plan {job} --seq-len 2k --deterministic --output saved.json"
    ));
    for again in ["", &format!(" {job}")] {
        let estimate = scratch.json(&format!("estimate --layout saved.json{again}"));
        assert_eq!(estimate, plan["layouts"][0]);
    }
}

#[test]
fn job_flags_amend_a_saved_job() {
    let scratch = with_layout();
    let amended = "--seq-len 8k --no-overlap --framework torchtitan";
    assert_eq!(
        scratch.json(&format!("estimate --layout saved.json {amended}")),
        scratch.json(&format!("estimate {MIXTRAL} {FLAGS} {amended}"))
    );
}

#[test]
fn the_files_stage_sizes_are_priced_whatever_the_framework_would_deal() {
    let scratch = with_layout();
    let saved = scratch.json("estimate --layout saved.json --framework nanotron");
    let from_flags = |more| {
        scratch.json(&format!(
            "estimate {MIXTRAL} {FLAGS} --framework nanotron{more}"
        ))
    };
    assert_eq!(saved, from_flags(" --stage-layers 16,16"));
    assert_eq!(from_flags("")["stage_layers"], json!([17, 15]));
    assert_ne!(saved["step_seconds"], from_flags("")["step_seconds"]);
}

#[test]
fn a_saved_layout_has_the_groups_of_its_flags() {
    let scratch = with_layout();
    let groups = scratch.json("groups --layout saved.json");
    let from_flags = format!("groups --cluster h100-sxm --devices 48 {FLAGS}");
    assert_eq!(groups, scratch.json(&from_flags));
    assert_eq!(groups["groups"]["dp-shard"][0], json!([0, 2, 4, 6]));
    assert_eq!(groups["groups"]["dp-replicate"][0], json!([0, 8, 16]));
    assert_eq!(groups["groups"]["edp-shard"][0], json!([0, 4]));
}

#[test]
fn a_named_group_is_scheduled_on_the_servers_that_it_lies_on() {
    let scratch = Scratch::new();
    let job = "examples/llama-3-8b.json --cluster h100-sxm --devices 24";
    scratch.text(&format!("estimate {job} --pp 2 --output saved.json"));
    let schedule = "schedule all-reduce --elements 100 --verify";
    for (group, first, servers) in [("", 0, "8,4"), (" --group dp --group-of 13", 12, "4,8")] {
        let mut ours = scratch.json(&format!("{schedule} --layout saved.json{group}"));
        let group = ours.as_object_mut().unwrap().remove("group").unwrap();
        assert_eq!(
            group["ranks"],
            json!((first..first + 12).collect::<Vec<_>>())
        );
        assert_eq!(
            ours,
            scratch.json(&format!("{schedule} --per-server {servers}"))
        );
    }

    let stored = scratch.text(&format!(
        "{schedule} --layout saved.json --trace trace.json --json"
    ));
    fs::write(scratch.path("steps.json"), stored).unwrap();
    assert_eq!(
        scratch.json("schedule --load steps.json --verify")["verified"],
        true
    );
    assert!(
        fs::read_to_string(scratch.path("trace.json"))
            .unwrap()
            .contains("h100-sxm")
    );
    scratch.refuses(
        &format!("{schedule} --layout saved.json --group xp"),
        "no axis \"xp\"",
    );
    scratch.refuses(
        &format!("{schedule} --layout saved.json --group-of 24"),
        "24 ranks holds rank 24",
    );
}

#[test]
fn a_layout_that_does_not_suit_is_refused_with_both_figures() {
    let scratch = with_layout();
    for (command, cause) in [
        ("estimate --devices 64", "for 48 ranks, but there are 64"),
        ("groups --devices 64", "for 48 ranks, but there are 64"),
        (
            "groups --rank-table examples/rank-table.json",
            "for 48 ranks, but there are 16",
        ),
        ("estimate examples/llama-3-70b.json", "32 layers, not 80"),
        ("estimate examples/llama-3-8b.json", "8 experts, not 0"),
        ("estimate --tp 4", "cannot be used with"),
        ("groups --shard-group 2", "cannot be used with"),
        (
            "schedule all-reduce --elements 4 --ranks 2",
            "cannot be used with",
        ),
    ] {
        scratch.refuses(&format!("{command} --layout saved.json"), cause);
    }
    scratch.refuses(
        "groups --layout examples/llama-3-8b.json",
        "not a saved layout",
    );
}

#[test]
fn a_layout_replaces_no_input_and_is_not_saved_when_nothing_fits() {
    let scratch = Scratch::new();
    let cluster = "base = 'v100'\ndevices = 2";
    fs::write(scratch.path("lab.toml"), cluster).unwrap();
    let plan = "plan examples/tiny-llama --cluster lab.toml --tp 1 --output";
    scratch.refuses(&format!("{plan} lab.toml"), "lab.toml is the input");
    assert_eq!(
        fs::read_to_string(scratch.path("lab.toml")).unwrap(),
        cluster
    );

    let output =
        scratch.run("plan examples/llama-3-70b.json --cluster lab.toml --output saved.json");
    assert_eq!(output.status.code(), Some(1));
    assert!(!scratch.path("saved.json").exists());
}

#[test]
fn a_saved_layout_is_resharded_as_its_flags_are_with_a_file_for_every_rank() {
    let scratch = Scratch::new();
    let job = "examples/tiny-llama --cluster ascend-a3 --devices 8";
    scratch.text(&format!(
        "plan {job} --tp 2 --pp 2 --vpp 2 --zero 1 --output saved.json"
    ));
    let file = |folder: &str, rank: u32, ranks: u32| {
        fs::read(scratch.path(&format!(
            "{folder}/rank-{rank:05}-of-{ranks:05}.safetensors"
        )))
        .unwrap()
    };
    let reshard = "reshard examples/tiny-llama";
    assert_eq!(
        scratch.json(&format!("{reshard} all --layout saved.json"))["files"],
        8
    );
    assert_eq!(
        scratch.json("diff examples/tiny-llama all")["identical"],
        true
    );

    scratch.text(&format!(
        "{reshard} one --layout saved.json --no-replicas --vocab-multiple 8"
    ));
    scratch.text(&format!(
        "{reshard} flags --tp 2 --vpp 2 --stage-layers 0,1,1,0 --vocab-multiple 8"
    ));
    assert!((0..4).all(|rank| file("one", rank, 4) == file("flags", rank, 4)));

    scratch.refuses(
        &format!("{reshard} out --layout saved.json --pp 2"),
        "cannot be used with",
    );
    scratch.refuses(
        &format!("{reshard} out --no-replicas --tp 2"),
        "--no-replicas",
    );
    let other = with_layout();
    other.refuses(
        &format!("{reshard} out --layout saved.json"),
        "32 layers, not 2",
    );
    assert!(!other.path("out").exists());
}
