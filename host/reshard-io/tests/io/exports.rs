//! Writing for trainers. The real ones load these forms in `cargo xtask interop`.

mod arguments;
mod jobs;
mod predictions;
mod runs;
mod settings;

use std::fs::{self, File};
use std::io;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use shardwright_config_io::ModelConfig;
use shardwright_reshard_io::{
    Checkpoint, Comparison, Dtype, Error, ExpertStorage, Export, ExportOptions, OptimizerForm,
    Processes, Selection, Trainer, model_tensors,
};
use tempfile::TempDir;

use crate::support::{self, degrees, edit, names, refused};
use crate::trainers::{compare, expected, listing, open, sample, samples_with, writable_copy};

const MEGATRONS: [Trainer; 3] = [
    Trainer::Megatron,
    Trainer::MegatronLegacy,
    Trainer::MindSpeed,
];

fn export_with(
    source: &Checkpoint,
    options: &ExportOptions,
    words: &str,
) -> Result<(Checkpoint, TempDir), Error> {
    let folder = TempDir::new().unwrap();
    Export::new(source, &folder, options, &degrees(words))?.write(|_| {})?;
    Ok((Checkpoint::open(&folder).unwrap(), folder))
}

/// With the padding of the samples.
fn export(
    source: &Checkpoint,
    trainer: Trainer,
    words: &str,
) -> Result<(Checkpoint, TempDir), Error> {
    let mut options = ExportOptions::new(trainer);
    options.vocab_multiple = Some(8).filter(|_| trainer != Trainer::MindSpeed);
    export_with(source, &options, words)
}

fn model_of_distinct_elements(config: &serde_json::Value) -> TempDir {
    let known = ModelConfig::parse(&config.to_string(), "config.json").unwrap();
    let tensors = model_tensors(&known, Dtype::U32, ExpertStorage::Separate).unwrap();
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("model.safetensors");
    let mut writer =
        shardwright_reshard_io::TensorFileWriter::create(file, tensors.clone()).unwrap();
    let mut numbers = 1u32..;
    for tensor in &tensors {
        let elements = numbers.by_ref().take(tensor.bytes() as usize / 4);
        writer
            .append(
                tensor.name(),
                &Vec::from_iter(elements.flat_map(u32::to_le_bytes)),
            )
            .unwrap();
    }
    writer.finish().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// A tiny config that any of the mapped families takes.
fn tiny(family: &str, changes: serde_json::Value) -> serde_json::Value {
    let mut config = support::config(
        family,
        json!({
            "num_hidden_layers": 4, "head_dim": 2, "vocab_size": 12, "max_position_embeddings": 64,
        }),
    );
    let mut parts = Vec::new();
    if family.contains("moe") || family.starts_with("deepseek") || family == "mixtral" {
        parts.push(json!({"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4}));
    }
    if family.starts_with("deepseek") {
        parts.push(json!({
            "num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 4, "n_group": 1,
            "topk_group": 1, "qk_nope_head_dim": 2, "qk_rope_head_dim": 4, "v_head_dim": 3,
        }));
    }
    for part in parts.into_iter().chain([changes]) {
        config
            .as_object_mut()
            .unwrap()
            .extend(part.as_object().unwrap().clone());
    }
    config
}

fn skipping(patterns: &[&str]) -> Selection {
    let mut selection = Selection::default();
    selection.skip = patterns.iter().map(|&pattern| pattern.into()).collect();
    selection
}

/// The tensors of one rank's file, by their keys there.
fn rank_file(folder: &Path, rank: &str) -> Checkpoint {
    let iteration = names(folder)
        .into_iter()
        .find(|name| folder.join(name).is_dir());
    Checkpoint::open(
        folder
            .join(iteration.unwrap())
            .join(rank)
            .join("model_optim_rng.pt"),
    )
    .unwrap()
}

/// Every file below a folder, with its bytes.
fn contents(folder: &Path) -> Vec<(String, Vec<u8>)> {
    let of_entry = |name: String| match fs::read(folder.join(&name)) {
        Ok(bytes) => vec![(name, bytes)],
        Err(_) => contents(&folder.join(&name))
            .into_iter()
            .map(|(inner, bytes)| (format!("{name}/{inner}"), bytes))
            .collect(),
    };
    names(folder).into_iter().flat_map(of_entry).collect()
}

#[test]
fn every_sample_survives_each_form_that_can_hold_it() {
    for name in samples_with("hf.txt") {
        let source = open(&name);
        let (written, _folder) = export(&source, Trainer::Dcp, "fsdp 3").unwrap();
        assert_eq!(
            listing(&written.as_hf().unwrap()),
            expected(&name, "hf.txt"),
            "{name}"
        );
        for trainer in MEGATRONS {
            let written = export(&source, trainer, "tp 2");
            if ["gemma", "glm", "gpt_oss", "qwen3_next", "qwen3_vl"]
                .iter()
                .any(|family| name.contains(family))
            {
                refused(written, &["Megatron's names are not mapped for model type"]);
            } else {
                assert_eq!(
                    listing(&written.unwrap().0.as_hf().unwrap()),
                    expected(&name, "hf.txt"),
                    "{name} {trainer:?}"
                );
            }
        }
    }
}

#[test]
fn a_state_dict_keeps_its_names_and_entries() {
    for name in [
        "dcp-appstate",
        "dcp-accelerate",
        "torchtitan-llama3",
        "verl-fsdp2",
        "deepspeed-zero3",
        "torch-pt-views",
        "dcp-unusual",
    ] {
        let source = open(name);
        let (written, _folder) = export(&source, Trainer::Dcp, "fsdp 4").unwrap();
        assert_eq!(compare(&source, &written), Comparison::default(), "{name}");
    }
}

#[test]
fn flat_partitions_and_numbered_states_get_their_parameters_names() {
    // The same run, saved by two trainers and in two stages of ZeRO.
    let state = |name: &str| {
        let all = listing(&export(&open(name), Trainer::Dcp, "").unwrap().0)
            .replace("app.optim.", "optimizer.");
        String::from_iter(
            all.split_inclusive('\n')
                .filter(|line| line.contains(" optimizer.state.")),
        )
    };
    assert_eq!(state("verl-fsdp2").lines().count(), 3 * 21);
    assert_eq!(state("verl-fsdp2"), state("dcp-appstate"));
    assert_eq!(state("deepspeed-zero2").lines().count(), 3 * 21);
    let shapes = |name| Vec::from_iter(state(name).lines().map(|line| line[17..].to_owned()));
    assert_eq!(shapes("deepspeed-zero3"), shapes("dcp-appstate"));
}

#[test]
fn mindspeed_gets_the_files_of_its_own_converter() {
    for (name, words) in [
        ("mindspeed-dense", "tp 2 pp 2"),
        ("mindspeed-moe", "tp 2 ep 2"),
        ("mindspeed-mla", "tp 2 ep 2"),
    ] {
        let (_, ours) = export(&open(name).as_hf().unwrap(), Trainer::MindSpeed, words).unwrap();
        let theirs = sample(name).join("checkpoint");
        let files = |folder: &Path| {
            Vec::from_iter(
                contents(folder)
                    .into_iter()
                    .map(|(file, _)| file)
                    .filter(|file| file != "config.json"),
            )
        };
        assert_eq!(files(ours.path()), files(&theirs));
        for file in files(&theirs).iter().filter(|file| file.ends_with(".pt")) {
            let [ours, theirs] = [ours.path(), &theirs]
                .map(|folder| listing(&Checkpoint::open(folder.join(file)).unwrap()));
            assert_eq!(ours, theirs, "{name}/{file}");
        }
    }
}

#[test]
fn archives_pass_a_zip_reader_that_checks_their_crcs() {
    let (_, folder) = export(
        &open("megatron-legacy-moe"),
        Trainer::MegatronLegacy,
        "tp 2",
    )
    .unwrap();
    let mut archive = zip::ZipArchive::new(
        File::open(
            folder
                .path()
                .join("iter_0000002/mp_rank_01/model_optim_rng.pt"),
        )
        .unwrap(),
    )
    .unwrap();
    assert!(archive.len() > 100);
    for index in 0..archive.len() {
        let mut member = archive.by_index(index).unwrap();
        assert_eq!(member.data_start().unwrap() % 64, 0);
        io::copy(&mut member, &mut io::sink()).unwrap();
    }
}

#[test]
fn degrees_that_do_not_fit_are_refused() {
    let source = open("mindspeed-moe");
    refused(
        export(&source, Trainer::Megatron, "tp 3 ep 3"),
        &["8 attention heads", "4 key-value heads", "4 experts"],
    );
    refused(
        export(&source, Trainer::MegatronLegacy, "tp 1 etp 2"),
        &["share a folder"],
    );
    refused(export(&source, Trainer::MindSpeed, "fsdp 2"), &["no fsdp"]);
    refused(
        export(&open("mindspeed-dense"), Trainer::Megatron, "ep 2"),
        &["no experts"],
    );
}

#[test]
fn processes_write_the_same_bytes_and_an_output_can_be_replaced() {
    let source = open("megatron-legacy-dense");
    for trainer in [Trainer::Megatron, Trainer::MegatronLegacy, Trainer::Dcp] {
        let (options, words) = (ExportOptions::new(trainer), "tp 2 pp 2");
        let (_, alone) = export_with(&source, &options, words).unwrap();
        let parent = TempDir::new().unwrap();
        let shared = parent.path().join("shared");
        let write = |words: &str, processes: Option<Processes>| {
            let mut layout = degrees(words);
            layout.processes = processes;
            layout.replace = processes.is_none();
            Export::new(&source, &shared, &options, &layout)
                .unwrap()
                .write(|_| {})
                .unwrap();
        };
        std::thread::scope(|scope| {
            for rank in 0..3 {
                scope.spawn(move || write(words, Some(Processes::new(rank, 3).unwrap())));
            }
        });
        assert_eq!(contents(&shared), contents(alone.path()));
        write("tp 1", None);
        write(words, None);
        assert_eq!(contents(&shared), contents(alone.path()));
    }
}

#[test]
fn one_form_replaces_another_but_no_other_iteration() {
    let folder = TempDir::new().unwrap();
    let mut layout = degrees("");
    layout.replace = true;
    let write = |name: &str, trainer| {
        Export::new(&open(name), &folder, &ExportOptions::new(trainer), &layout)?.write(|_| {})
    };
    for (name, trainer) in [
        ("megatron-dist-dense", Trainer::Megatron),
        ("mindspeed-dense", Trainer::MegatronLegacy),
        ("live-mixtral", Trainer::Dcp),
        ("live-mixtral", Trainer::Megatron),
    ] {
        write(name, trainer).unwrap();
    }
    assert_eq!(
        names(folder.path()),
        [
            "config.json",
            "latest_checkpointed_iteration.txt",
            "release"
        ]
    );
    fs::create_dir(folder.path().join("iter_0000500")).unwrap();
    refused(write("live-mixtral", Trainer::Megatron), &["iter_0000500/"]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(14), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn any_model_survives_two_forms_at_any_degrees(
        family in prop::sample::select(&["llama", "qwen2", "qwen3", "mixtral", "qwen2_moe", "qwen3_moe",
            "deepseek_v3"][..]),
        is_tied: bool,
        trips in prop::array::uniform2((0..3usize, 0..3u32, 0..4usize, 0..3u32, any::<[bool; 4]>())),
    ) {
        let changes = json!({
            "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": if family == "deepseek_v3" { 8 }
            else { 4 }, "head_dim": 2,
            "vocab_size": 12, "tie_word_embeddings": is_tied,
        });
        let mut config = support::config(family, changes);
        let has_experts = !["llama", "qwen2", "qwen3"].contains(&family);
        let experts = json!({
            "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2,
            "moe_intermediate_size": 4,
            "shared_expert_intermediate_size": 8, "first_k_dense_replace": 1, "q_lora_rank": 8, "kv_lora_rank": 4,
            "qk_nope_head_dim": 2,
            "qk_rope_head_dim": 4, "v_head_dim": 3,
        });
        config.as_object_mut().unwrap()
            .extend(experts.as_object().unwrap().clone().into_iter().filter(|_| has_experts));
        let mut folders = vec![model_of_distinct_elements(&config)];
        let original = Checkpoint::open(&folders[0]).unwrap();
        for (form, tp, pipeline, ep, [transformer_engine, grouped_gemm, whole_experts, has_empty_layers]) in trips {
            let mut options = ExportOptions::new(MEGATRONS[form]);
            options.transformer_engine = Some(transformer_engine);
            options.grouped_gemm = Some(grouped_gemm && (transformer_engine || form == 2));
            let mut words = format!("tp {} {}", 1 << tp, ["pp 1", "pp 3", "pp 2 vpp 2", "stage-layers \
                0,3,1"][pipeline]);
            if has_empty_layers && form == 2 && pipeline < 3 {
                options.noop_layers = vec![0, 3];
            }
            if has_experts {
                words += &format!(" ep {} etp {}", 1 << ep, if whole_experts { 1 } else { 1 << tp });
            }
            let (written, folder) =
                export_with(&Checkpoint::open(folders.last().unwrap()).unwrap(), &options, &words).unwrap();
            prop_assert_eq!(original.diff(&written.as_hf().unwrap(), |_| {}).unwrap().differences, []);
            folders.push(folder);
        }
    }
}
