//! `estimate` and `calibrate`.

use crate::{number, shardwright};

const MIXTRAL: &str = "estimate mixtral-8x7b.json --cluster h100-sxm --devices 8 --seq-len 4096 --global-batch 8 --tp \
    2 --ep 8 --zero 1";

#[test]
fn a_layout_that_does_not_fit_still_gets_its_answer() {
    let estimate = shardwright(&format!("{MIXTRAL} --etp 1 --json"), &[]).json(0);
    assert_eq!(
        (&estimate["fits"], &estimate["dp"], &estimate["zero"]),
        (&false.into(), &4.into(), &1.into())
    );
    let state: f64 = ["weights", "gradients", "optimizer"]
        .iter()
        .map(|part| number(&estimate["memory"][part]))
        .sum();
    assert_eq!(state * f64::from(1 << 30), 108_699_881_472.0);
    for (parts, whole) in [("time", "step_seconds"), ("memory", "peak_memory_gib")] {
        let sum: f64 = estimate[parts]
            .as_object()
            .unwrap()
            .values()
            .map(number)
            .sum();
        assert!((sum / number(&estimate[whole]) - 1.0).abs() < 1e-9);
    }
    assert!(
        shardwright(&format!("{MIXTRAL} --etp 1"), &[])
            .stdout
            .contains("It does not fit")
    );
    shardwright(MIXTRAL, &[]).assert_refused("--etp defaults to --tp");
}

#[test]
fn an_estimate_says_why_a_plan_would_not_offer_it() {
    let line = "estimate qwen2.5-7b.json --cluster h200 --devices 14 --global-batch 8";
    assert!(
        shardwright(&format!("{line} --tp 7"), &[])
            .stdout
            .contains("neither divides the 4 KV heads")
    );
    shardwright(&format!("{line} --tp 4"), &[]).assert_refused("does not divide the 14 devices");
    shardwright(&format!("{line} --tp 2"), &[]).assert_refused("dp × micro-batch is 7");
}

#[test]
fn each_run_gets_a_line() {
    let folder = tempfile::tempdir().unwrap();
    let table = folder.path().join("runs.jsonl");
    let row = |id: &str, tp: u32| {
        let model = serde_json::json!({"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12,
            "vocab_size": 50257});
        serde_json::json!({"id": id, "model": model, "framework": "ours", "cluster": "v100", "devices": 8,
            "seq_len": 1024, "global_batch": 8, "tp": tp})
    };
    std::fs::write(&table, format!("{}\n{}\n", row("bad", 3), row("good", 2))).unwrap();
    let lines = shardwright("estimate --json --runs", &[&table]).json_lines(0);
    assert!(lines[0]["id"] == "bad" && lines[0]["error"].as_str().unwrap().contains("line 1"));
    assert!(lines[1]["id"] == "good" && lines[1]["dp"] == 4 && lines.len() == 2);
    shardwright(
        "calibrate --output",
        &[&folder.path().join("out.toml"), &table],
    )
    .assert_refused("line 1");
    shardwright("estimate --runs runs.csv --tp 2", &[]).assert_refused("cannot be used with");

    std::fs::write(&table, row("good", 2).to_string()).unwrap();
    shardwright(
        "calibrate --output",
        &[&folder.path().join("out.toml"), &table],
    )
    .assert_refused("no run with a step_seconds");
    assert!(!folder.path().join("out.toml").exists());
}

#[test]
fn a_calibrated_profile_is_what_estimates_then_use() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["ours.toml", "ours.json"] {
        let profile = folder.path().join(name);
        let fit = shardwright(
            "calibrate runs.csv --from-textbook --json --output",
            &[&profile],
        )
        .json(0);
        assert!(
            number(&fit["after"]["time_median"]) < number(&fit["before"]["time_median"]) / 2.0,
            "{fit}"
        );
        assert_eq!(
            (
                fit["constants"].as_object().unwrap().len(),
                &fit["framework"]
            ),
            (24, &"megatron-core".into())
        );
        let lines =
            shardwright("estimate --runs runs.csv --json --profile", &[&profile]).json_lines(0);
        let measured = [1.387, 2.9646, 2.0737, 1.4768, 1.758];
        let mut errors: Vec<f64> = lines
            .iter()
            .zip(measured)
            .map(|(line, time)| (number(&line["step_seconds"]) / time - 1.0).abs())
            .collect();
        errors.sort_by(f64::total_cmp);
        assert!((errors[2] - number(&fit["after"]["time_median"])).abs() < 1e-9);
    }
}

#[test]
fn calibrating_never_overwrites_the_runs() {
    let folder = tempfile::tempdir().unwrap();
    let table = folder.path().join("runs.csv");
    let text = "model_type,n_embd,n_layer,cluster,devices,seq_len,global_batch,step_seconds\ngpt2,768,12,v100,8,1024,8,0.1\n";
    std::fs::write(&table, text).unwrap();
    shardwright("calibrate --output", &[&table, &table]).assert_refused("is the input");
    assert_eq!(std::fs::read_to_string(table).unwrap(), text);
}

#[test]
fn columns_line_up_under_names_of_any_width() {
    let folder = tempfile::tempdir().unwrap();
    let table = folder.path().join("runs.csv");
    let header = "id,model_type,n_embd,n_layer,cluster,devices,seq_len,global_batch\n";
    // Two wide characters fill four columns, and a combining accent fills none.
    let ids = ["abcd", "模型", "cafe\u{301}"];
    let rows = ids.map(|id| format!("{id},gpt2,768,12,v100,8,1024,8\n"));
    std::fs::write(&table, header.to_owned() + &rows.concat()).unwrap();
    let text = shardwright("estimate --runs", &[&table]).stdout;
    let rests = ids.map(|id| text.lines().find_map(|line| line.strip_prefix(id)).unwrap());
    assert_eq!(rests, [rests[0]; 3]);
}
