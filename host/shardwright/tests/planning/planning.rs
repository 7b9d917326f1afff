//! `plan` and its page.

use crate::{number, shardwright};

const SMALL: &str = "plan llama-3-8b.json --cluster h100-sxm --devices 8 --global-batch 32";

#[test]
fn layouts_fit_come_fastest_first_and_match_their_estimates() {
    let job =
        "llama-3-70b.json --cluster ascend-a3 --devices 256 --seq-len 4k --global-batch 512 --json";
    let plan = shardwright(&format!("plan {job} --top 4 --cp 1"), &[]).json(0);
    let layouts = plan["layouts"].as_array().unwrap();
    assert_eq!(
        (&plan["parameters"], layouts.len()),
        (&70_553_706_496u64.into(), 4)
    );
    assert!(number(&plan["searched"]) > 100.0 && plan["unmeasured"][0] == "the cluster ascend-a3");
    assert!(layouts.is_sorted_by_key(|layout| number(&layout["step_seconds"])));
    for layout in layouts {
        assert!(layout["fits"] == true && layout["rejected"].is_null() && layout["cp"] == 1);
        // Every choice is a key of the estimate, and a flag of the same name.
        let keys = layout
            .as_object()
            .unwrap()
            .iter()
            .take_while(|(key, _)| *key != "parameters");
        let flag = |(key, value): (&String, &serde_json::Value)| {
            let value = value.to_string().replace(['"', '[', ']'], "");
            format!("--{}={value} ", key.replace('_', "-"))
        };
        let chosen = keys.filter(|(key, value)| {
            !value.is_null() && !["dp", "sequence_parallel"].contains(&key.as_str())
        });
        let flags: String = chosen.map(flag).collect();
        assert_eq!(
            &shardwright(&format!("estimate {job} {flags}"), &[]).json(0),
            layout
        );
    }
}

#[test]
fn people_get_a_table_and_each_frameworks_flags() {
    let text = shardwright(
        "plan qwen2.5-7b.json --cluster cluster.toml --devices 3 --pp 3 --vpp 1 --global-batch 12",
        &[],
    )
    .stdout;
    for expected in [
        "on 3 × lab",
        "headroom",
        "for: the cluster lab.",
        "--pipeline-model-parallel-layout 'Et*10|t*10|t*8L'",
        "pipeline_parallel_degree=3,",
    ] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn on_ascend_the_flags_are_mindspeeds_and_no_others() {
    let line = "plan llama-3-70b.json --cluster atlas-900-a2 --devices 32 --tp 8 --global-batch 64";
    let text = shardwright(line, &[]).stdout;
    for expected in [
        "mindspeed profile",
        "Flags for MindSpeed-LLM",
        "export CUDA_DEVICE_MAX_CONNECTIONS=1",
        "--use-flash-attn",
    ] {
        assert!(text.contains(expected), "{text}");
    }
    for absent in ["Megatron-LM", "torchtitan", "--tp-comm-overlap"] {
        assert!(!text.contains(absent), "{text}");
    }
    let launch = shardwright(&format!("{line} --json"), &[]).json(0)["launch"].take();
    assert_eq!(
        launch["mindspeed"]["environment"],
        serde_json::json!({"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    );
    assert!(launch["megatron"]["environment"].is_object());
}

#[test]
fn it_says_which_feature_made_a_layout_fit() {
    let line = "plan llama-3-70b.json --cluster ascend-a2 --devices 32 --tp 4 --cp 1 --seq-len 8k --global-batch 64";
    let first = shardwright(&format!("{line} --json"), &[]).json(0)["layouts"][0].take();
    let savings = first["fits_thanks_to"].as_object().unwrap();
    assert!(savings.values().map(number).sum::<f64>() > number(&first["headroom_gib"]));
    assert!(
        shardwright(line, &[])
            .stdout
            .contains("The first layout fits thanks to ")
    );
}

#[test]
fn headroom_can_be_demanded() {
    let first = |flags: &str| {
        shardwright(&format!("{SMALL} --json {flags}"), &[]).json(0)["layouts"][0].take()
    };
    assert!(
        number(&first("")["headroom_gib"]) < 40.0
            && number(&first("--headroom 40GiB --top 1e9")["headroom_gib"]) >= 40.0
    );
}

#[test]
fn when_nothing_fits_it_says_by_how_much() {
    let line = "plan llama-3-70b.json --cluster h100-sxm --devices 8 --global-batch 8";
    let answer = shardwright(&format!("{line} --json"), &[]).json(1);
    let short = number(&answer["misses_by_gib"]);
    // 16 bytes for each parameter, over eight devices, against what is usable of 80 GiB.
    assert!(answer["layouts"][0].is_null() && (52.0..64.0).contains(&short));
    assert!(
        shardwright(line, &[])
            .stdout
            .contains(&format!("misses by {short:.1} GiB"))
    );
    assert_eq!(
        shardwright(&format!("{line} --json --allow-offload"), &[]).json(0)["layouts"][0]["offload"],
        "optimizer"
    );
}

#[test]
fn bad_input_gets_one_clear_message() {
    for (flags, cause) in [
        ("--tp 0", "must be at least 1"),
        ("--tp 99999999999", "the limit is 4294967295"),
        (
            "--tp 3",
            "tp is 3, which does not divide the 32 attention heads",
        ),
        (
            "--pp 4000000000 --cp 4000000000",
            "does not divide the 8 devices",
        ),
        ("--stage-layers 16,15", "add up to 31"),
        ("--recompute-module-layers nrom=2", "did you mean \"norm\""),
        ("--recompute-module-layers norm", "write it as norm=2"),
        ("--fp8-weights", "fp8 weights need the precision fp8"),
        ("--gradient-bytes 3", "4 bytes or 2"),
        ("--zero 4", "0..=3"),
        (
            "--recompute full --recompute-layers 0",
            "recompute is full, but recompute_layers is 0",
        ),
        ("--allow-offload --offload none", "cannot be used with"),
        ("--recompute ful", "similar value exists: 'full'"),
        ("--framework torchtitian", "did you mean \"torchtitan\""),
        ("--headroom 4", "give it a unit"),
        (
            "--html no/such/folder.html",
            "cannot write no/such/folder.html",
        ),
    ] {
        shardwright(&format!("{SMALL} {flags}"), &[]).assert_refused(cause);
    }
    shardwright("plan llama-3-8b.json --cluster h100 --devices 8", &[])
        .assert_refused("did you mean \"h100-sxm\"");
    shardwright("plan llama-3-8b.json --cluster h200", &[]).assert_refused("--devices is required");
    shardwright(
        "plan llama-3-8b.json --cluster cluster.toml --devices 64",
        &[],
    )
    .assert_refused("the cluster has 32");
    shardwright("plan runs.csv --cluster h200 --devices 8", &[])
        .assert_refused("runs.csv is not valid JSON");
}

#[test]
fn a_checkpoints_fp8_blocks_limit_tp() {
    shardwright(
        "plan deepseek-v3.json --cluster h200 --devices 512 --tp 32",
        &[],
    )
    .assert_refused("split its fp8 blocks of 128");
}

#[test]
fn the_page_stands_alone_and_keeps_names_as_text() {
    let folder = tempfile::tempdir().unwrap();
    let (cluster, page) = (
        folder.path().join("cluster.toml"),
        folder.path().join("plan.html"),
    );
    std::fs::write(&cluster, "base = 'h200'\nname = '<b>R&D</b>'").unwrap();
    let line = "plan mixtral-8x7b.json --devices 12 --global-batch 24 --cp 1 --html";
    assert_eq!(
        shardwright(line, &[&page, &"--cluster", &cluster]).status,
        0
    );
    let html = std::fs::read_to_string(page).unwrap();
    assert!(html.contains("&lt;b&gt;R&amp;D&lt;/b&gt;"));
    assert_eq!(
        (
            html.matches("<svg").count(),
            html.matches("<title>rank ").count()
        ),
        (5, 12)
    );
    for absent in ["<b>", "<script", "http", "src=", "NaN", "inf"] {
        assert!(!html.contains(absent), "{absent}");
    }
}

#[test]
fn presets_say_where_their_figures_come_from() {
    let clusters = shardwright("clusters --json", &[]).json(0)["clusters"].take();
    let a3 = clusters
        .as_array()
        .unwrap()
        .iter()
        .find(|cluster| cluster["name"] == "ascend-a3")
        .unwrap();
    assert_eq!(
        a3["tflops"],
        serde_json::json!({"value": 376.0, "provenance": "second-hand"})
    );
    assert!(shardwright("clusters", &[]).stdout.contains("989 p"));
}
