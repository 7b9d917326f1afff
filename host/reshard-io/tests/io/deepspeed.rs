//! What DeepSpeed saves with AutoTP, with experts, and beside ZeRO's partitions.

use std::fs;

use shardwright_reshard_io::Checkpoint;

use crate::support::{refused, replace};
use crate::trainers::{expected, listing, open, sample, writable_copy};
use crate::verl::{as_dcp, moments};

#[test]
fn weights_and_moments_are_those_of_the_live_engine() {
    for kind in [
        "zero1-frozen",
        "zero3-subgroups",
        "autotp",
        "autotp-fused",
        "experts",
    ] {
        let name = format!("deepspeed-{kind}");
        assert_eq!(
            listing(&open(&name)),
            expected(&name, "weights.txt"),
            "{name}"
        );
        assert_eq!(
            moments(&sample(&name).join("checkpoint")),
            expected(&name, "moments.txt"),
            "{name}"
        );
    }
}

#[test]
fn autoep_gives_back_the_model_that_it_started_from() {
    let name = "deepspeed-autoep-untrained";
    assert_eq!(
        listing(&open(name).as_hf().unwrap()),
        expected(name, "model.txt")
    );
}

#[test]
fn groups_the_loss_scale_and_each_ranks_own_state_come_along() {
    let (written, _folder) = as_dcp(&sample("deepspeed-zero3-subgroups/checkpoint"), &[]).unwrap();
    for (name, value) in [
        (
            "optimizer.param_groups.0.params",
            r#"["0.weight", "2.weight"]"#,
        ),
        (
            "optimizer.param_groups.1.params",
            r#"["1.bias", "2.bias", "3.bias"]"#,
        ),
        ("optimizer.param_groups.1.weight_decay", "0.0"),
        ("optimizer.loss_scaler.cur_scale", "1.0"),
        ("global_steps", "2"),
        ("epoch", "3"),
        ("position", "0"),
        ("rank_1.position", "1"),
    ] {
        let found = written.read_entry(name).unwrap();
        assert_eq!(
            found.map(|value| value.to_string()).as_deref(),
            Some(value),
            "{name}"
        );
    }
    assert_eq!(
        written
            .entries()
            .filter(|name| name.starts_with("rank_"))
            .count(),
        1
    );
}

#[test]
fn a_lost_or_stale_file_is_named() {
    for (name, file, words) in [
        (
            "deepspeed-autotp",
            "mp_rank_01_model_states.pt",
            "mp_rank_01_model_states.pt is missing",
        ),
        (
            "deepspeed-autotp",
            "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt",
            "rank 1's file *mp_rank_01_optim",
        ),
        (
            "deepspeed-experts",
            "layer_0_expert_3_mp_rank_00_model_states.pt",
            "layer_0_expert_3_* is missing",
        ),
    ] {
        let copy = writable_copy(name);
        fs::remove_file(copy.path().join("global_step2").join(file)).unwrap();
        refused(Checkpoint::open(&copy), &["incomplete", words]);
    }
    let copy = writable_copy("deepspeed-experts");
    let expert = |number: u32| {
        copy.path().join(format!(
            "global_step2/layer_0_expert_{number}_mp_rank_00_model_states.pt"
        ))
    };
    fs::copy(expert(0), expert(4)).unwrap();
    refused(Checkpoint::open(&copy), &["has 4 experts", "files for 5"]);
    fs::rename(expert(4), expert(1)).unwrap();
    refused(Checkpoint::open(&copy), &["is not of expert 1"]);
}

#[test]
fn shards_whose_cut_is_not_recorded_are_refused() {
    let copy = writable_copy("deepspeed-autotp");
    replace(
        &copy.path().join("global_step2/mp_rank_00_model_states.pt"),
        b"affine_map",
        b"another_id",
    );
    refused(Checkpoint::open(&copy), &["does not record how"]);
}
