//! A trainer's damaged checkpoint is converted or refused. The input is a list of edits to a sample.
#![no_main]

use std::fs;
use std::path::{Path, PathBuf};

use shardwright_fuzz::{Draw, shown};
use shardwright_reshard_io::{
    Checkpoint, Export, ExportOptions, OpenOptions, ReshardOptions, Selection, Trainer,
};

const SAMPLES: [&str; 30] = [
    "awq",
    "dcp-accelerate",
    "deepspeed-autoep-untrained",
    "deepspeed-autotp",
    "deepspeed-autotp-fused",
    "deepspeed-experts",
    "deepspeed-zero1-frozen",
    "deepspeed-zero2",
    "deepspeed-zero3",
    "deepspeed-zero3-subgroups",
    "gptq-reordered",
    "megatron-0.12",
    "megatron-dist-flat-optimizer",
    "megatron-dist-moe",
    "megatron-legacy-dense",
    "megatron-legacy-moe",
    "megatron-low-halves-flat",
    "megatron-low-halves-reshardable",
    "megatron-prediction",
    "mindspeed-mla",
    "torch-bin",
    "torchtitan-llama3",
    "transformers-trainer",
    "verl-fsdp1",
    "verl-fsdp1-lora",
    "verl-fsdp1-no-mesh",
    "verl-fsdp2",
    "verl-fsdp2-buffers",
    "verl-fsdp2-over-tp",
    "verl-megatron",
];
const TRAINERS: [Trainer; 4] = [
    Trainer::Megatron,
    Trainer::MegatronLegacy,
    Trainer::MindSpeed,
    Trainer::Dcp,
];

fn files_below(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else {
        return vec![path.into()];
    };
    let mut files = Vec::from_iter(entries.flat_map(|entry| files_below(&entry.unwrap().path())));
    files.sort();
    files
}

/// Edits keep the length, so that an archive's offsets hold. Most change one of a pickle's small
/// numbers, which are the sizes, strides and degrees.
fn damage(bytes: &mut [u8], draw: &mut Draw<'_>) {
    let numbers = Vec::from_iter((1..bytes.len()).filter(|&at| bytes[at - 1] == b'K'));
    for _ in 0..=draw.below(3) {
        let anywhere = draw.below(bytes.len() as u32) as usize;
        let number = numbers.get(draw.below(numbers.len() as u32 + 1) as usize);
        bytes[*number.filter(|_| draw.below(4) > 0).unwrap_or(&anywhere)] = draw.any();
    }
    // Checksums of zero are not checked, so the edits get past them.
    const CRC: usize = 16;
    for at in 0..bytes.len().saturating_sub(CRC + 4) {
        if bytes[at..].starts_with(b"PK\x01\x02") {
            bytes[at + CRC..][..4].fill(0);
        }
    }
}

fn check(draw: &mut Draw<'_>) -> Option<()> {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../host/reshard-io/tests/trainers");
    let sample = samples.join(draw.one_of(&SAMPLES));
    let folder = tempfile::tempdir().unwrap();
    let files = files_below(&sample.join("checkpoint"));
    // The same edits to every file keep the ranks alike, and so get further.
    let victim = draw.maybe(|draw| draw.below(files.len() as u32) as usize);
    let edits = draw.list(64, Draw::any);
    let lost = draw.maybe(|draw| draw.below(4 * files.len() as u32) as usize);
    // Without its shards, verl's Megatron folder is read from Hugging Face's files.
    let has_shards: bool = draw.any();
    for (index, file) in files.iter().enumerate() {
        if lost == Some(index) || (!has_shards && file.parent()?.ends_with("model/dist_ckpt")) {
            continue;
        }
        let mut bytes = fs::read(file).unwrap();
        if victim.map_or(
            file.extension().is_some_and(|ending| ending == "pt"),
            |victim| victim == index,
        ) {
            damage(&mut bytes, &mut Draw::new(&edits));
        }
        let copy = folder.path().join(file.strip_prefix(&sample).unwrap());
        fs::create_dir_all(copy.parent()?).unwrap();
        fs::write(copy, bytes).unwrap();
    }
    let mut options = OpenOptions::default();
    options.config = draw
        .maybe(|_| sample.join("config.json"))
        .filter(|config| config.exists());
    let source = shown(Checkpoint::open_with(
        folder.path().join("checkpoint"),
        &options,
    ))
    .filter(|source| source.bytes() < 1 << 24)?;
    shown(source.as_hf().and_then(|model| model.sha256(|_| {})));
    let mut adapter = Selection::default();
    adapter.only.push("*lora_*".into());
    shown(source.as_hf_with(&adapter));
    let mut layout = ReshardOptions::default();
    [layout.tp, layout.pp, layout.ep] = [(); 3].map(|()| draw.maybe(|draw| draw.below(5)));
    shown(source.placements(&layout));
    let plan = shown(Export::new(
        &source,
        folder.path().join("target"),
        &ExportOptions::new(draw.one_of(&TRAINERS)),
        &layout,
    ));
    shown(plan.filter(|plan| plan.bytes() < 1 << 24)?.write(|_| {})).map(drop)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(&mut Draw::new(bytes));
});
