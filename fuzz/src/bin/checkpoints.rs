//! A damaged checkpoint of any format is read or refused. The input is a list of edits to a sample.
#![no_main]

use std::fs;
use std::path::{Path, PathBuf};

use shardwright_fuzz::{Draw, shown};
use shardwright_reshard_io::{Checkpoint, Reshard, ReshardOptions};

const SAMPLES: [&str; 6] = [
    "dcp-2x2",
    "dcp-native-2x2",
    "dcp-native-strided",
    "hf-tiny-llama",
    "rank-files-v1",
    "rank-files-v1-tp",
];

fn files_of(sample: &str) -> Vec<PathBuf> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../host/reshard-io/tests/checkpoints")
        .join(sample);
    let mut files: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    files.sort();
    files
}

fn damage(bytes: &mut Vec<u8>, is_safetensors: bool, draw: &mut Draw<'_>) {
    let header = is_safetensors.then(|| u64::from_le_bytes(bytes[..8].try_into().unwrap()));
    let before = bytes.len();
    for _ in 0..=draw.below(4) {
        let at = draw.below(
            header
                .map_or(bytes.len() as u32, |len| len as u32 + 8)
                .min(bytes.len() as u32)
                + 1,
        ) as usize;
        let inserted = match draw.below(3) {
            0 => draw.size().to_string().into_bytes(),
            _ => draw.list(8, Draw::any),
        };
        let removed = if draw.any() {
            inserted.len()
        } else {
            draw.below(8) as usize
        };
        bytes.splice(at..bytes.len().min(at + removed), inserted);
    }
    // With the header's length mended, the edits get past the first check.
    if let Some(len) = header.filter(|_| draw.below(8) > 0) {
        let mended = len
            .wrapping_add(bytes.len() as u64)
            .wrapping_sub(before as u64);
        bytes[..8].copy_from_slice(&mended.to_le_bytes());
    }
}

fn check(draw: &mut Draw<'_>) -> Option<()> {
    let files = files_of(draw.one_of(&SAMPLES));
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("source");
    let victim = draw.below(files.len() as u32) as usize;
    fs::create_dir(&source).unwrap();
    for (index, file) in files.iter().enumerate() {
        let mut bytes = fs::read(file).unwrap();
        if index == victim {
            damage(
                &mut bytes,
                file.extension()
                    .is_some_and(|extension| extension == "safetensors"),
                draw,
            );
        }
        fs::write(source.join(file.file_name()?), bytes).unwrap();
    }
    let checkpoint =
        shown(Checkpoint::open(source)).filter(|checkpoint| checkpoint.bytes() < 1 << 24)?;
    shown(checkpoint.sha256(|_| {}))?;
    let mut options = ReshardOptions::default();
    [options.tp, options.pp, options.fsdp] = [(); 3].map(|()| draw.maybe(|draw| draw.below(5)));
    shown(Reshard::new(
        &checkpoint,
        folder.path().join("target"),
        &options,
    ))
    .map(drop)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(&mut Draw::new(bytes));
});
