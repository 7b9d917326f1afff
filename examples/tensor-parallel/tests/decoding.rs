//! The example, as a user runs it.

use std::path::Path;

use assert_cmd::cargo::cargo_bin_cmd;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

fn read(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn the_tiny_model_has_the_tokens_and_the_logits_of_transformers() {
    let output = tempfile::NamedTempFile::new().unwrap();
    cargo_bin_cmd!()
        .arg("--output")
        .arg(output.path())
        .assert()
        .success();
    let ours = read(output.path());
    let theirs = read("tests/transformers.json");
    assert_eq!(ours["tokens"], theirs["tokens"]);
    let numbers = |row: &Value| serde_json::from_value::<Vec<f64>>(row.clone()).unwrap();
    let last = numbers(ours["logits"].as_array().unwrap().last().unwrap());
    let expected = numbers(&theirs["last_logits"]);
    assert_eq!(last.len(), expected.len());
    assert!(last.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-7));
}

#[test]
fn a_setting_that_it_does_not_compute_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let mut config = read("../tiny-llama/config.json");
    config["rope_parameters"] = json!({"rope_type": "yarn", "factor": 2.0});
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let refused = cargo_bin_cmd!().arg(folder.path()).assert().failure();
    let message = String::from_utf8_lossy(&refused.get_output().stderr);
    assert!(
        message.contains("the type yarn is not supported"),
        "{message}"
    );
}

#[test]
fn at_most_twenty_lines_are_about_parallelism() {
    let sources = [
        include_str!("../src/compare.rs"),
        include_str!("../src/llama.rs"),
    ];
    let lines = sources.into_iter().flat_map(str::lines);
    let (marked, rest): (Vec<_>, Vec<_>) = lines.partition(|line| line.ends_with("// parallel"));
    assert!(marked.len() <= 20, "{} lines", marked.len());
    let is_a_call = |line: &&str| line.contains("world.") || line.contains("share.");
    assert_eq!(rest.into_iter().find(is_a_call), None);
}

proptest! {
    #![proptest_config(Config {
        cases: 8,
        rng_seed: RngSeed::Fixed(26),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_prompt_has_the_same_logits_at_any_degree(
        prompt in prop::collection::vec(0..100u32, 1..5),
        degree in 2..11u32,
    ) {
        let prompt = Vec::from_iter(prompt.iter().map(u32::to_string)).join(",");
        cargo_bin_cmd!().args(["--prompt", &prompt, "--degrees", &format!("1,{degree}")]).assert().success();
    }
}
