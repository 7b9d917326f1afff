//! Tables of runs.

use shardwright_config_io::{parse_runs, read_runs};
use shardwright_cost_model::{Framework, Module, Zero};
use shardwright_topology::Seconds;

use crate::assert_refused;

const MODEL: &str =
    r#"{"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257}"#;
const HEADER: &str = "id,model.model_type,model.n_embd,model.n_layer,model.n_head,model.vocab_size,cluster,devices,seq_len,global_batch,tp,step_seconds";
const ROW: &str = "a,gpt2,768,12,12,50257,h200,8,1024,64,2,0.25";

fn line(more: &str) -> String {
    format!(
        r#"{{"id": "a", "model": {MODEL}, "cluster": "h200", "devices": 8, "seq_len": 1024, "global_batch": 64, "tp": 2, "step_seconds": 0.25{more}}}"#
    )
}

fn only(text: &str) -> shardwright_config_io::RunRow {
    let mut rows = parse_runs(text, "runs").unwrap();
    assert_eq!(rows.len(), 1, "{text}");
    rows.remove(0)
}

#[test]
fn every_form_of_a_table_gives_the_same_run() {
    let csv = format!("{HEADER}\n{ROW}\n");
    let quoted = format!("\"{}\"", MODEL.replace('"', "\"\""));
    let forms = [
        format!(
            "\r\n{}\r\n\r\n",
            line(r#", "cp": null, "precision": "", "peak_memory_gib": NaN, "note": [Infinity]"#)
        ),
        format!(
            "[\n{}\n]",
            line(r#", "micro_batch": 1.0, "source": "x", "sweep": 3"#)
        ),
        format!(
            "My runs, in May\r\n,,\r\n{}\r\n,,,\r\n{ROW}\r\n",
            HEADER.to_uppercase()
        ),
        csv.replace(',', ";").replace("0.25", "0,25"),
        csv.replace(',', "\t")
            .replace("model.", "")
            .replace("1024", " 1024.0 "),
        format!(
            "id,model,cluster,dp,seq_len,global_batch,tp,step_seconds\na,{quoted},H200,4,1k,64,2,\"0,25\""
        ),
    ];
    let expected = format!("{:?}", only(&line("")));
    assert!(expected.contains("step_time: Some(Seconds(0.25))"));
    for text in forms {
        assert_eq!(format!("{:?}", only(&text)), expected, "{text}");
    }
}

#[test]
fn optional_keys_are_heeded() {
    let crashed = only(&line(r#", "status": "crashed""#));
    assert_eq!(
        (crashed.run.unwrap().step_time, crashed.warnings.len()),
        (None, 1)
    );
    let run = |more| only(&line(more)).run.unwrap();
    assert_eq!(run(r#", "time_noisy": true"#).step_time, None);
    assert_eq!(
        (
            run(r#", "status": "oom""#).fitted,
            run(r#", "status": "ok""#).fitted
        ),
        (Some(false), Some(true))
    );
    assert_eq!(run(r#", "status": "ok", "recompute": null"#).fitted, None);
    assert_eq!(
        run(r#", "inter_node_gbit": 800"#)
            .planner
            .cluster()
            .machine()
            .links()[1]
            .bandwidth()
            .gb_per_s(),
        12.5
    );
    assert_eq!(
        (
            run(r#", "pp": 2"#).layout.vpp,
            run(r#", "pp": 2, "vpp": null"#).layout.vpp
        ),
        (1, 4)
    );
    assert_eq!(
        (run("").layout.zero, run(r#", "zero": 3"#).layout.zero),
        (Zero::Optimizer, Zero::Weights)
    );
    assert_eq!(
        run(r#", "framework": "Megatron_Core""#)
            .planner
            .profile()
            .framework(),
        Framework::MegatronCore
    );
    let unknown = only(&line(r#", "framework": "ours""#));
    assert_eq!(
        (
            unknown.run.unwrap().planner.profile().framework(),
            unknown.warnings.len()
        ),
        (Framework::Generic, 1)
    );
}

#[test]
fn an_unknown_dense_family_is_read_with_a_warning_if_its_sizes_are_all_there() {
    let sizes = r#""hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "intermediate_size": 11008, "vocab_size": 32000"#;
    let row = |keys: &str| {
        only(&line("").replace(MODEL, &format!(r#"{{"model_type": "ours", {keys}}}"#)))
    };
    assert!(row(sizes).warnings[0].starts_with("unknown architecture \"ours\""));
    assert_eq!(
        row(sizes).run.unwrap().planner.model().parameters().0,
        6_738_415_616
    );
    assert_refused(
        row(&format!(r#"{sizes}, "num_experts": 8"#)).run,
        "unknown architecture",
    );
    assert_refused(row(r#""hidden_size": 4096"#).run, "unknown architecture");
}

#[test]
fn a_bad_row_names_its_line_and_spoils_no_other() {
    let text = [
        line(""),
        line(r#", "pp": 3"#),
        "{broken".to_owned(),
        line(r#", "dp": 2"#),
        line(r#", "recompute": "ful""#),
        line(""),
    ]
    .join("\n");
    let rows = parse_runs(&text, "runs").unwrap();
    assert!(rows[0].run.is_ok() && rows[5].run.is_ok() && rows[2].id == 3);
    assert_refused(rows[1].run.as_ref(), "runs, line 2: tp × cp × pp is 6");
    assert_refused(rows[2].run.as_ref(), "runs, line 3 is not valid JSON");
    assert_refused(rows[3].run.as_ref(), "dp is 2, but tp, cp and pp leave 4");
    assert_refused(rows[4].run.as_ref(), "did you mean \"full\"");
}

#[test]
fn doubtful_tables_are_refused() {
    let row = |from, to| only(&format!("{HEADER}\n{}", ROW.replace(from, to))).run;
    assert_refused(
        row("0.25", "\"1,250\""),
        "step_seconds is \"1,250 (decimals or thousands?)\"",
    );
    assert_refused(row("0.25", "0,25"), "13 cells, but the header has 12");
    assert_refused(row(",0.25", ""), "11 cells");
    assert_refused(row("0.25", "-1"), "must be above 0");
    assert_eq!(row("0.25", "1.250").unwrap().step_time, Some(Seconds(1.25)));
    let german = format!("{HEADER}\n{ROW}")
        .replace(',', ";")
        .replace("0.25", "0,25")
        .replace("1024", "1.000");
    assert_refused(only(&german).run, "thousands or decimals");
    assert_refused(
        parse_runs(&format!("{HEADER},tp\n{ROW},1"), "runs"),
        "two columns named \"tp\"",
    );
    assert_refused(parse_runs(HEADER, "runs"), "no runs");
    assert_refused(parse_runs("", "runs"), "expected JSON lines, or CSV");
}

#[test]
fn paths_are_relative_to_the_table() {
    let folder = tempfile::tempdir().unwrap();
    let table = "model,cluster,devices,seq_len,global_batch\nm.json,c.toml,8,1024,8";
    for (name, text) in [
        ("m.json", MODEL),
        ("c.toml", "base = 'v100'"),
        ("runs.csv", &format!("\u{feff}{table}")),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let run = read_runs(folder.path().join("runs.csv"))
        .unwrap()
        .remove(0)
        .run
        .unwrap();
    assert_eq!(
        (
            run.planner.model().parameters().0,
            run.planner.cluster().device().memory().gib()
        ),
        (124_439_808, 32.0)
    );
}

#[test]
fn a_recipes_lists_read_alike_from_json_and_from_a_spreadsheet() {
    let json = line(
        r#", "pp": 2, "stage_layers": [7, 5], "recompute_modules": ["norm", "mlp"], "recompute_module_layers": {"mlp": [3, 1]}, "lora_rank": 8, "lora_targets": ["qkv"]"#,
    );
    let run = only(&json).run.unwrap();
    assert_eq!(run.layout.stage_layers.unwrap().to_string(), "7,5");
    assert_eq!(run.layout.recompute.module_layers(Module::Mlp, 1), Some(1));
    assert_eq!(run.planner.job().lora.unwrap().targets.to_string(), "qkv");
    let columns = "pp,stage_layers,recompute_modules,lora_rank,lora_targets";
    for (column, cells) in [
        // As a person types them, as pandas saves them, and as it flattens them.
        (
            "recompute_module_layers",
            r#"2,"7,5",norm mlp,8,qkv,"mlp=3,1""#,
        ),
        (
            "recompute_module_layers",
            r#"2,"[7, 5]","['norm', 'mlp']",8.0,['qkv'],"{'mlp': [3, 1]}""#,
        ),
        (
            "recompute_module_layers.mlp",
            r#"2,"[7, 5]","['norm', 'mlp']",8,['qkv'],"[3, 1]""#,
        ),
    ] {
        let typed = only(&format!("{HEADER},{columns},{column}\n{ROW},{cells}\n"))
            .run
            .unwrap();
        assert_eq!(
            (typed.layout, typed.planner.job()),
            (run.layout, run.planner.job())
        );
    }
    for (keys, cause) in [
        (
            r#", "recompute_modules": ["nrom"]"#,
            "did you mean \"norm\"",
        ),
        (r#", "optimizer_state_bytes": 16"#, "must be 12 or 8"),
        (r#", "pp": 2, "stage_layers": [7, 4]"#, "add up to 11"),
        (
            r#", "pp": 2, "recompute_module_layers": {"mlp": [1, 2, 3]}"#,
            "listed for 3 stages, but pp is 2",
        ),
    ] {
        assert_refused(only(&line(keys)).run, cause);
    }
}

#[test]
fn a_named_machine_picks_its_chip_and_a_first_steps_memory_is_no_peak() {
    let run = |keys| only(&line(keys).replace("h200", "ascend-a2")).run.unwrap();
    let tflops = |keys| run(keys).planner.cluster().device().peak().tflops();
    let machines = [
        r#", "machine": "Atlas 800T A2""#,
        r#", "machine": "Atlas 900 A2 PODc""#,
        "",
    ];
    assert_eq!(machines.map(tflops), [295.0, 354.0, 313.0]);
    let early = run(r#", "peak_memory_gib": 2, "memory_kind": "first_step""#);
    assert_eq!(
        (
            early.peak_memory,
            early.first_step_memory.map(|size| size.gib())
        ),
        (None, Some(2.0))
    );
}

#[test]
fn keys_that_a_row_leaves_out_mean_what_published_runs_imply() {
    let experts = r#"{"model_type": "mixtral", "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 8}"#;
    let layout = |keys: &str| {
        only(&line(keys).replace(MODEL, experts))
            .run
            .unwrap()
            .layout
    };
    assert_eq!([layout("").etp(), layout(r#", "ep": 2"#).etp()], [2, 1]);
    // Every row of a spreadsheet fills each column, also where it has nothing to say.
    let filled = r#", "recompute": "none", "recompute_layers": 0, "offload": "none", "offload_layers": 0,
        "cp_exchange": "ring", "ulysses_degree": 1, "lora_rank": 0"#;
    assert_eq!(layout(filled), layout(""));
    for (keys, recomputed) in [
        (
            r#", "recompute": "none", "recompute_layers": 3"#,
            "3 layers",
        ),
        (
            r#", "recompute": "none", "recompute_modules": "norm""#,
            "norm",
        ),
        (
            r#", "other": ["moe-zero-memory-level0"]"#,
            "activation,dispatch",
        ),
        (
            r#", "recompute": "full", "other": "x, moe-zero-memory-level0""#,
            "full",
        ),
    ] {
        assert_eq!(layout(keys).recompute.to_string(), recomputed);
    }
}

#[test]
fn a_row_whose_keys_contradict_each_other_is_refused() {
    for (keys, cause) in [
        (
            r#", "recompute": "full", "recompute_layers": 0"#,
            "recompute_layers is 0",
        ),
        (
            r#", "recompute": "full", "recompute_modules": "mlp""#,
            "leaves no layer",
        ),
        (r#", "offload_layers": 2"#, "need offload to be activations"),
        (
            r#", "offload": "both", "offload_layers": 0"#,
            "offloaded layers is 0",
        ),
        (
            r#", "cp": 4, "ulysses_degree": 2"#,
            "needs cp_exchange to be hybrid",
        ),
    ] {
        assert_refused(only(&line(keys)).run, cause);
    }
}

#[test]
fn an_id_in_another_encoding_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("runs.jsonl");
    let text = line(r#", "id": "m?ller""#);
    let latin_1 = text
        .bytes()
        .map(|byte| if byte == b'?' { 0xfc } else { byte });
    std::fs::write(&path, Vec::from_iter(latin_1)).unwrap();
    let error = read_runs(&path).unwrap().remove(0).run.unwrap_err();
    assert!(
        error
            .to_string()
            .contains(r#"id "m?ller" is in an encoding other than UTF-8"#),
        "{error}"
    );
}

#[test]
fn text_may_still_have_its_byte_order_mark() {
    assert!(only(&format!("\u{feff}{}", line(""))).run.is_ok());
}

#[test]
fn a_column_that_looks_like_a_setting_is_refused_and_any_other_is_named() {
    for column in [
        "tensor_parallel",
        "microbatch",
        "globl_batch",
        "activation_checkpointing",
        "num_gpus",
    ] {
        assert_refused(only(&line(&format!(r#", "{column}": 2"#))).run, column);
    }
    let row = only(&line(r#", "owner": "us", "note_tensor_parallel": 2"#));
    assert!(row.run.is_ok());
    assert_eq!(row.warnings, [r#"the column "owner" is not used"#]);
}
