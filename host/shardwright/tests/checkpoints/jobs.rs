//! The flags that `reshard` asks of a trainer's job.

use super::*;

#[test]
fn a_planned_job_is_asked_for_no_flag_that_plan_did_not_print() {
    let folder = scratch();
    let plan =
        "plan llama --cluster ascend-a3 --devices 4 --tp 2 --pp 2 --zero 1 --output layout.json";
    let plan = report(&folder, plan, 0);
    let printed = plan["launch"]["mindspeed"]["arguments"].as_array().unwrap();
    let printed = Vec::from_iter(printed.iter().filter_map(Value::as_str)).join(" ");
    let written = report(
        &folder,
        "reshard llama planned --to mindspeed --layout layout.json",
        0,
    );
    let asked = written["job_flags"]
        .as_array()
        .unwrap()
        .iter()
        .filter_map(Value::as_str);
    // The model's own flags follow.
    let asked = Vec::from_iter(asked.take_while(|flag| !flag.starts_with("--padded-vocab-size")));
    assert!(
        asked.contains(&"--pipeline-model-parallel-size 2"),
        "{asked:?}"
    );
    assert!(
        asked.iter().all(|flag| printed.contains(flag)),
        "{asked:?} in {printed}"
    );
}

#[test]
fn the_flags_are_printed_for_a_shell_and_only_for_a_trainer() {
    let folder = scratch();
    let output = run(
        &folder,
        "reshard llama run --to megatron --stage-layers 2,0 --numbered-layers",
    );
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.contains("--pipeline-model-parallel-layout 'Et*2|L'"),
        "{text}"
    );
    assert!(text.contains("--moe-layer-freq '[0,0]'"), "{text}");
    assert_eq!(
        report(&folder, "reshard run model --to hf", 0)["job_flags"],
        json!([])
    );
}
