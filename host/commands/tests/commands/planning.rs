//! `plan`, `estimate`, `calibrate` and `groups`.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use shardwright_commands::{
    Caller, Collector, Error, EstimateReport, Severity, calibrate, estimate, from_keywords, groups,
    plan,
};
use shardwright_cost_model::Rejection;

use crate::request;

const MODEL: &str = r#"{"model_type": "mixtral", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16,
    "num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2,
    "vocab_size": 32000, "max_position_embeddings": 8192}"#;

/// The keywords of a small job, with more.
fn job(more: Value) -> Value {
    let mut keywords =
        json!({"model": {"text": MODEL}, "cluster": "h200", "devices": 16, "global_batch": 32});
    keywords
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    keywords
}

fn estimated(keywords: Value) -> Result<Value, Error> {
    let report = estimate(&from_keywords(&keywords)?, &Collector::default())?;
    Ok(json!(report))
}

proptest! {
    #![proptest_config(crate::seeded(24))]

    /// The limit on memory is low, so that the layouts recompute in many ways.
    #[test]
    fn a_plans_keys_and_its_saved_file_both_give_its_estimates(
        framework in select(&["megatron-core", "mindspeed", "torchtitan", "default"][..]),
        pp in select(&[1, 2, 4][..]),
        headroom_gib in 100..118,
    ) {
        let pins = json!({"framework": framework, "pp": pp, "cp": 1, "headroom": format!("{headroom_gib}GiB"),
            "top": 40});
        let report = plan(&request(job(pins)), &Collector::default()).unwrap();
        let printed = json!(report);
        for (found, figures) in report.found.layouts.iter().zip(printed["layouts"].as_array().unwrap()) {
            let keys = figures.as_object().unwrap().iter().take_while(|(key, _)| *key != "parameters");
            let mut keywords =
                job(keys.filter(|(key, _)| *key != "dp").map(|(key, value)| (key, value.clone())).collect());
            keywords["framework"] = json!(framework);
            let saved = report.setup.saved(&found.layout).unwrap().to_json();
            for again in [estimated(keywords).unwrap(), estimated(json!({"layout": {"text": saved}})).unwrap()] {
                let step = again["step_seconds"].as_f64().unwrap();
                prop_assert!((step / found.time.total().0 - 1.0).abs() < 1e-12);
                for key in ["memory", "recompute", "recompute_layers", "recompute_modules", "stage_layers", "etp"] {
                    prop_assert_eq!(&again[key], &figures[key]);
                }
            }
        }
        prop_assert!(!report.found.layouts.is_empty());
    }
}

#[test]
fn every_spelling_of_a_keyword_gives_the_same_report() {
    let plain = json!({"tp": 2, "pp": 2, "seq_len": 8192, "tp_overlap": true, "stage_layers": [9, 7],
        "recompute_modules": ["mla-up", "moe"], "recompute_module_layers": {"norm": [2, 1]}});
    let typed = json!({"tp": "2", "pp": 2.0, "seq_len": "8k", "tp_overlap": "Yes", "stage_layers": "9, 7", "ep": null,
        "recompute_modules": "MLA_UP moe", "recompute_module_layers": "norm=2,1"});
    let report = estimated(job(plain)).unwrap();
    assert_eq!(
        report["recompute_modules"],
        json!(["norm", "moe", "mla-up"])
    );
    assert_eq!((&report["etp"], &report["dp"]), (&json!(2), &json!(4)));
    assert_eq!(estimated(job(typed)).unwrap(), report);
}

#[test]
fn errors_are_told_apart_by_their_types() {
    let error = |more| estimated(job(more)).unwrap_err();
    assert!(
        matches!(error(json!({"dp": 2})), Error::UnknownOption { option, .. } if option == "dp")
    );
    assert!(matches!(error(json!({"tp": -1})), Error::Invalid(_)));
    assert!(matches!(
        error(json!({"devices": null})),
        Error::Missing("--devices")
    ));
    assert!(matches!(
        error(json!({"accumulate": "f32"})),
        Error::Needs(..)
    ));
    assert!(matches!(
        error(json!({"runs": "runs.csv"})),
        Error::Conflict(..)
    ));
    assert!(matches!(error(json!({"devices": 0})), Error::Job(_)));
    assert!(matches!(
        error(json!({"tp": 4, "ep": 8})),
        Error::DefaultEtp(_)
    ));
    assert!(matches!(
        error(json!({"tp": 4, "ep": 8, "etp": 4})),
        Error::Layout(_)
    ));
    assert_eq!(
        error(json!({"model": "nowhere"})).io_kind(),
        Some(ErrorKind::NotFound)
    );
    assert_eq!(error(json!({"tp": 3})).io_kind(), None);
    for contradiction in [
        json!({"recompute": "full", "recompute_layers": 0}),
        json!({"recompute": "full", "recompute_modules": "norm"}),
        json!({"recompute": "none", "recompute_layers": 2}),
        json!({"recompute": "none", "recompute_module_layers": "norm=2"}),
        json!({"offload": "optimizer", "offload_modules": "attention"}),
        json!({"cp": 4, "cp_exchange": "ulysses", "ulysses_degree": 2}),
    ] {
        assert!(matches!(
            error(contradiction),
            Error::Layout(Rejection::Contradiction { .. })
        ));
    }
}

#[test]
fn remarks_reach_the_caller_before_an_error_and_a_stopped_command_writes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let output = folder.path().join("layout.json");
    let caller = Collector::default();
    caller.stop_flag().unwrap().store(true, Ordering::Relaxed);
    let stopped = plan(
        &request(job(json!({"seq_len": "16k", "output": output}))),
        &caller,
    );
    assert!(matches!(stopped, Err(Error::Stopped)) && !output.exists());
    let [remark] = &caller.into_remarks()[..] else {
        panic!("one remark")
    };
    assert_eq!(remark.severity, Severity::Warning);
    assert_eq!(
        remark.text,
        "the config provides for sequences of 8192 tokens, not 16384"
    );
}

#[test]
fn a_plan_in_which_nothing_fits_is_a_report() {
    let report = plan(
        &request(job(json!({"headroom": "129GiB"}))),
        &Collector::default(),
    )
    .unwrap();
    assert!(report.found.layouts.is_empty() && report.misses_by_gib() > Some(0.0));
    assert_eq!(
        json!(report)["misses_by_gib"],
        report.misses_by_gib().unwrap()
    );
}

#[test]
fn a_table_gives_a_report_for_each_row_and_a_profile() {
    let folder = tempfile::tempdir().unwrap();
    let table = folder.path().join("runs.csv");
    let header = "model_type,n_embd,n_layer,cluster,devices,seq_len,global_batch,tp,step_seconds";
    let row = |tp| format!("\ngpt2,768,12,v100,8,1024,8,{tp},0.5");
    let run_on = |rows: String| {
        std::fs::write(&table, header.to_owned() + &rows).unwrap();
        estimate(&request(json!({"runs": table})), &Collector::default()).unwrap()
    };
    assert!(run_on(row(3)).check().is_err());
    let EstimateReport::Runs(runs) = run_on(row(3) + &row(2)) else {
        panic!("a table")
    };
    assert_eq!(
        [runs[0].answer.is_ok(), runs[1].answer.is_ok()],
        [false, true]
    );
    run_on(row(2)).check().unwrap();
    let fit = calibrate(&request(json!({"runs": table})), &Collector::default()).unwrap();
    assert!(fit.after.time_median < fit.before.time_median);
}

#[test]
fn groups_are_listed_for_one_rank_or_for_all() {
    let listed = |keywords| json!(groups(&request(keywords), &Collector::default()).unwrap());
    let all = listed(json!({"devices": 4, "tp": 2}));
    assert_eq!(all["groups"]["dp"], json!([[0, 2], [1, 3]]));
    let one = listed(json!({"devices": 16, "tp": 8, "rank": 9, "cluster": "h200"}));
    assert_eq!(one["groups"]["dp"], json!([[1, 9]]));
    assert_eq!(one["links"]["dp"], json!([{"level": 1, "gb_per_s": 50.0}]));
}

#[cfg(unix)]
#[test]
fn a_path_need_not_be_unicode() {
    use std::os::unix::ffi::OsStrExt;
    let folder = tempfile::tempdir().unwrap();
    let path = folder
        .path()
        .join(std::ffi::OsStr::from_bytes(b"caf\xe9.json"));
    let spelt = json!(path.as_os_str());
    let saved = estimated(job(json!({"tp": 2, "output": spelt}))).unwrap();
    assert!(path.exists());
    assert_eq!(estimated(json!({"layout": spelt})).unwrap(), saved);
}
