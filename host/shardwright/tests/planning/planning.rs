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
    assert!(number(&plan["searched"]) > 1000.0 && plan["unmeasured"][0] == "the cluster ascend-a3");
    assert!(layouts.is_sorted_by_key(|layout| number(&layout["step_seconds"])));
    for layout in layouts {
        assert!(layout["fits"] == true && layout["rejected"].is_null() && layout["cp"] == 1);
        let flag = |key: &str| {
            format!(
                "--{} {}",
                key.replace('_', "-"),
                layout[key].to_string().replace('"', "")
            )
        };
        let flags = ["tp", "pp", "vpp", "zero", "micro_batch", "recompute"]
            .map(flag)
            .join(" ");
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
        "--pipeline-model-parallel-layout 'Et*9|t*10|t*9L'",
        "--parallelism.pipeline_parallel_degree 3",
    ] {
        assert!(text.contains(expected), "{text}");
    }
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
    // 18 bytes for each parameter, over eight devices, against what is usable of 80 GiB.
    assert!(answer["layouts"][0].is_null() && (68.0..80.0).contains(&short));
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
        ("--zero 4", "0..=3"),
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
fn f8_a_checkpoints_fp8_blocks_limit_tp() {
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
