//! Any bytes, as a `torch.save` file or as `.metadata`, are read or refused, and what is read can be
//! written again without loss.
#![no_main]

use std::fs;

use shardwright_fuzz::shown;
use shardwright_reshard_io::{
    Checkpoint, DiffOptions, Export, ExportOptions, ReshardOptions, Trainer,
};

fn check(bytes: &[u8]) -> Option<()> {
    let folder = tempfile::tempdir().unwrap();
    let is_metadata = bytes.starts_with(b"\x80\x04");
    let path = folder
        .path()
        .join(if is_metadata { ".metadata" } else { "model.pt" });
    fs::write(&path, bytes).unwrap();
    let source = shown(Checkpoint::open(&path)).filter(|source| source.bytes() < 1 << 20)?;
    shown(source.sha256(|_| {}))?;
    // An entry may hold a tensor too, which a stride of 0 can make as large as it likes.
    let (target, layout) = (folder.path().join("target"), ReshardOptions::default());
    let plan = shown(Export::new(
        &source,
        &target,
        &ExportOptions::new(Trainer::Dcp),
        &layout,
    ));
    shown(plan.filter(|plan| plan.bytes() < 1 << 20)?.write(|_| {}))?;
    let written = shown(Checkpoint::open(&target))?;
    let found = shown(source.diff_with(&written, &DiffOptions::default(), |_| {}))?;
    assert_eq!(found.differences, []);
    Some(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
});
