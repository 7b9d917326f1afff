//! Runs that move with their optimizer.

use shardwright_tensor_files::pickle::Value;

use super::jobs::as_planned;
use super::*;

/// An entry of a checkpoint, or of the file that it was opened from.
fn entry(checkpoint: &Checkpoint, name: &str) -> Value {
    checkpoint
        .read_entry(name)
        .unwrap()
        .unwrap_or_else(|| panic!("no entry {name}"))
}

fn elements<const N: usize>(checkpoint: &Checkpoint, name: &str) -> Vec<[u8; N]> {
    let tensor = checkpoint.tensor(name).unwrap();
    let mut bytes = vec![0; tensor.bytes() as usize];
    checkpoint.load(name, tensor.dtype(), &mut bytes).unwrap();
    bytes.as_chunks().0.into()
}

fn states(checkpoint: &Checkpoint) -> String {
    let (live, _folder) = export(checkpoint, Trainer::Dcp, "").unwrap();
    String::from_iter(
        listing(&live)
            .split_inclusive('\n')
            .filter(|line| line.contains("optimizer.state.")),
    )
}

#[test]
fn low_halves_hold_every_bit_of_the_f32_weights() {
    let source = open("megatron-legacy-moe");
    let mut options = ExportOptions::new(Trainer::Megatron);
    options.optimizer = OptimizerForm::PrecisionAware;
    for words in ["", "tp 2 pp 2 ep 2 etp 1"] {
        let (written, _folder) = export_with(&source, &options, words).unwrap();
        let is_low =
            |tensor: &&_| shardwright_reshard_io::TensorInfo::name(tensor).ends_with(".param");
        assert!(
            written
                .tensors()
                .filter(is_low)
                .all(|tensor| tensor.dtype() == Dtype::I16)
        );
        assert_eq!(
            written.tensor("output_layer.weight").unwrap().dtype(),
            Dtype::Bf16
        );
        let moments = |checkpoint| {
            String::from_iter(
                states(checkpoint)
                    .split_inclusive('\n')
                    .filter(|line| line.contains("exp_avg")),
            )
        };
        assert_eq!(moments(&written), moments(&source));
        let [ours, theirs] =
            [&written, &source].map(|checkpoint| export(checkpoint, Trainer::Dcp, "").unwrap());
        for name in ["lm_head.weight", "model.layers.1.mlp.experts.down_proj"] {
            let master = format!("optimizer.state.{name}.master_weight");
            assert_eq!(
                elements::<4>(&ours.0, &master),
                elements::<4>(&theirs.0, name)
            );
        }
        refused(
            export(&written, Trainer::MegatronLegacy, ""),
            &["torch_dist", "--optimizer distributed"],
        );
    }
}

#[test]
fn the_precision_aware_optimizers_own_states_are_joined() {
    // Megatron saved first moments of three times the f32 weights, some of which lie halfway between two bf16.
    for name in [
        "megatron-low-halves-flat",
        "megatron-low-halves-reshardable",
    ] {
        let (live, _folder) = export(&open(name), Trainer::Dcp, "").unwrap();
        let masters = Vec::from_iter(
            live.tensors()
                .filter_map(|tensor| tensor.name().strip_suffix("master_weight")),
        );
        assert_eq!(masters.len(), 12);
        for start in masters {
            let [master, moment] = ["master_weight", "exp_avg"]
                .map(|state| elements(&live, &format!("{start}{state}")));
            let tripled = master
                .into_iter()
                .map(|bytes| (3.0 * f32::from_le_bytes(bytes)).to_le_bytes());
            assert_eq!(Vec::from_iter(tripled), moment, "{name} {start}");
        }
        let (again, _folder) = export(&open(name), Trainer::Megatron, "tp 2").unwrap();
        assert!(again.tensors().any(|tensor| tensor.dtype() == Dtype::I16));
        assert_eq!(states(&again), states(&open(name)));
    }
}

#[test]
fn the_place_in_the_data_is_read_from_its_own_file() {
    let (written, _folder) =
        export(&open("megatron-low-halves-flat"), Trainer::Megatron, "").unwrap();
    let common = entry(&written, "common_state/shard_0_1");
    assert_eq!(
        common.get("args").field("consumed_train_samples").count(),
        Some(8)
    );
    let copy = writable_copy("megatron-low-halves-flat");
    fs::remove_file(copy.path().join("iter_0000001/train_state.pt")).unwrap();
    let source = Checkpoint::open(&copy).unwrap();
    refused(
        export(&source, Trainer::Megatron, ""),
        &["train_state.pt is missing"],
    );
    source.as_hf().unwrap();
}

#[test]
fn a_planned_job_gets_its_own_kind_of_optimizer() {
    let source = open("megatron-legacy-dense");
    let config = serde_json::from_str(&expected("megatron-legacy-dense", "config.json")).unwrap();
    let plan = |trainer| {
        as_planned(&source, &config, trainer, |_, layout| {
            layout.reuse_fp32_param = true
        })
    };
    let planned = plan(Trainer::Megatron).unwrap();
    planned.assert_both_have(&[
        "--use-precision-aware-optimizer",
        "--overlap-grad-reduce",
        "--bf16",
    ]);
    let key = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.\
        dtype_(torch.bfloat16, torch.float32).bucket_idx_0.param";
    assert_eq!(
        Checkpoint::open(&planned.folder)
            .unwrap()
            .tensor(key)
            .unwrap()
            .dtype(),
        Dtype::I16
    );
    refused(plan(Trainer::MindSpeed), &["--reuse-fp32-param false"]);
}

#[test]
fn groups_have_the_keys_of_both_kinds_of_adam() {
    for name in ["dcp-appstate", "verl-fsdp2", "deepspeed-zero2"] {
        let (written, _folder) = export(&open(name), Trainer::Megatron, "").unwrap();
        let common = entry(&written, "common_state/shard_0_1");
        let groups = common
            .get("optimizer")
            .get("optimizer")
            .get("param_groups")
            .items();
        assert_eq!(groups.len(), 2);
        for group in groups {
            assert!(
                group.get("bias_correction").is_true()
                    && matches!(group.get("step"), Value::Int(1..)),
                "{name}"
            );
        }
    }
    let (live, _folder) = export(&open("megatron-low-halves-flat"), Trainer::Dcp, "").unwrap();
    for key in [
        "amsgrad",
        "maximize",
        "foreach",
        "capturable",
        "differentiable",
        "fused",
        "decoupled_weight_decay",
    ] {
        entry(&live, &format!("optimizer.param_groups.0.{key}"));
    }
}

#[test]
fn an_entry_that_would_be_dropped_must_be_skipped() {
    let mut source = open("dcp-appstate");
    let folder = TempDir::new().unwrap();
    Export::new(
        &source,
        &folder,
        &ExportOptions::new(Trainer::Dcp),
        &degrees(""),
    )
    .unwrap()
    .write(|_| {})
    .unwrap();
    edit(&folder.path().join(".metadata"), |bytes| {
        for at in 0..bytes.len() - 5 {
            if bytes[at..].starts_with(b"sched") {
                bytes[at..at + 5].copy_from_slice(b"novel");
            }
        }
    });
    let mut renamed = Checkpoint::open(&folder).unwrap();
    renamed.share_config(&source);
    source = renamed;
    let mut options = ExportOptions::new(Trainer::Megatron);
    refused(
        export_with(&source, &options, ""),
        &["app.novel.T_max", "--skip"],
    );
    source.as_hf().unwrap();
    options.selection = skipping(&["app.novel.*"]);
    export_with(&source, &options, "").unwrap();
}

#[test]
fn a_lost_common_file_or_a_stale_rank_is_refused() {
    let copy = writable_copy("megatron-0.16");
    fs::remove_file(copy.path().join("common.pt")).unwrap();
    refused(
        Checkpoint::open(&copy),
        &["incomplete", "common.pt is missing"],
    );
    let copy = writable_copy("megatron-legacy-dense");
    fs::create_dir(copy.path().join("iter_0000002/mp_rank_02_000")).unwrap();
    refused(Checkpoint::open(&copy), &["not of the degrees"]);
}

#[test]
fn megatrons_flat_buffers_become_what_it_saves_itself_as_reshardable() {
    let (written, _folder) = export(
        &open("megatron-dist-flat-optimizer"),
        Trainer::Megatron,
        "tp 2",
    )
    .unwrap();
    assert_eq!(
        listing(&written),
        expected("megatron-dist-reshardable-optimizer", "stored.txt")
    );
    let source = open("megatron-dist-flat-optimizer");
    for name in source
        .entries()
        .filter(|name| name.contains("_extra_state"))
    {
        assert!(written.entries().any(|own| own == name), "{name}");
    }
}

#[test]
fn a_run_that_goes_to_other_degrees_and_back_has_the_files_that_megatron_wrote() {
    for (name, own, other) in [
        ("megatron-legacy-dense", "tp 2 pp 2", "tp 4"),
        ("megatron-legacy-moe", "ep 2", "tp 2 pp 2"),
    ] {
        for trainer in [Trainer::Megatron, Trainer::MegatronLegacy] {
            let (away, _first) = export(&open(name), trainer, other).unwrap();
            let (_, back) = export(&away, Trainer::MegatronLegacy, own).unwrap();
            let original = sample(name).join("checkpoint");
            for (file, _) in contents(&original)
                .iter()
                .filter(|(file, _)| file.ends_with(".pt"))
            {
                let tensors = |folder: &Path| {
                    let all = listing(&Checkpoint::open(folder.join(file)).unwrap());
                    String::from_iter(
                        all.split_inclusive('\n')
                            .filter(|line| !line.contains("rng_state")),
                    )
                };
                assert_eq!(
                    tensors(back.path()),
                    tensors(&original),
                    "{name}/{file} through {trainer:?}"
                );
            }
        }
    }
}

#[test]
fn a_run_comes_back_from_fsdp_with_its_moments() {
    let source = open("megatron-dist-reshardable-optimizer");
    let (away, _first) = export(&source, Trainer::Dcp, "fsdp 2").unwrap();
    let (back, folder) = export(&away, Trainer::Megatron, "tp 2").unwrap();
    // The vocabulary's padding is not the model's, and stays behind.
    let inner = |checkpoint| {
        String::from_iter(
            listing(checkpoint)
                .split_inclusive('\n')
                .filter(|line| line.contains("decoder")),
        )
    };
    assert_eq!(inner(&back), inner(&source));
    assert!(folder.path().join("iter_0000002").exists());
}

#[test]
fn flat_buffers_in_another_order_are_refused_but_the_weights_convert() {
    let copy = writable_copy("megatron-legacy-dense");
    let file = |rank: &str| {
        copy.path()
            .join(format!("iter_0000002/mp_rank_{rank}_000/distrib_optim.pt"))
    };
    let other = fs::read(file("01")).unwrap();
    edit(&file("00"), |bytes| *bytes = other);
    let source = Checkpoint::open(&copy).unwrap();
    refused(
        export(&source, Trainer::Megatron, ""),
        &["flat buffers do not hold tensor"],
    );
    fs::remove_file(file("00")).unwrap();
    let source = Checkpoint::open(&copy).unwrap();
    refused(export(&source, Trainer::Megatron, ""), &["its optimizer"]);

    let mut options = ExportOptions::new(Trainer::Megatron);
    options.optimizer = OptimizerForm::None;
    let (written, _folder) = export_with(&source, &options, "tp 2").unwrap();
    assert_eq!(
        written.tensor("output_layer.weight").unwrap().shape(),
        [64, 16]
    );
    assert_eq!(written.tensors().len(), 9);
}
