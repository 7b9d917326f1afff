//! What appears at the destination, and what never does.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::sync::atomic::{AtomicU64, Ordering};

use serde_json::Value;
use shardwright_reshard_io::{
    Checkpoint, Dtype, Processes, Reshard, TensorFile, TensorFileWriter, TensorInfo,
};
use tempfile::TempDir;

use crate::support::*;

#[test]
fn a_whole_checkpoint_has_an_index_and_its_companions() {
    let source = copy_of("hf-tiny-llama");
    for name in ["tokenizer.json", "pytorch_model.bin", ".gitattributes"] {
        fs::write(source.path().join(name), name).unwrap();
    }
    let mut options = degrees("");
    options.max_file_bytes = 80_000;
    let whole = reshard(split(&source, "tp 2"), &options).unwrap();
    let files = [
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ];
    let expected = [
        "config.json",
        "generation_config.json",
        files[0],
        files[1],
        "model.safetensors.index.json",
        "tokenizer.json",
    ];
    assert_eq!(names(whole.path()), expected);
    let index = |folder: &TempDir| {
        serde_json::from_slice::<Value>(&fs::read(folder.path().join(expected[4])).unwrap())
            .unwrap()
    };
    assert_eq!(
        index(&whole)["metadata"]["total_size"],
        index(&source)["metadata"]["total_size"]
    );
    assert_eq!(
        Checkpoint::open(&whole)
            .unwrap()
            .diff(&Checkpoint::open(&source).unwrap(), |_| {})
            .unwrap()
            .differences,
        []
    );
}

#[test]
fn the_destination_is_replaced_only_if_asked_and_never_is_the_source() {
    let parent = TempDir::new().unwrap();
    let (inside, taken) = (parent.path().join("source"), copy_of("rank-files-v1"));
    fs::rename(copy_of("dcp-2x2").keep(), &inside).unwrap();
    let (source, mut options) = (open_whole(&inside).unwrap(), degrees(""));
    refused(Reshard::new(&source, &taken, &options), &["already exists"]);

    options.replace = true;
    std::os::unix::fs::symlink(&inside, taken.path().join("link")).unwrap();
    for overlap in [
        inside.clone(),
        inside.join("new"),
        inside.join("new/.."),
        parent.path().into(),
        taken.path().join("link"),
    ] {
        refused(
            Reshard::new(&source, overlap, &options),
            &["overlaps the source"],
        );
    }
    fs::remove_file(taken.path().join("link")).unwrap();
    let notes = TempDir::new().unwrap();
    fs::write(notes.path().join("thesis.txt"), "years of work").unwrap();
    refused(
        Reshard::new(&source, &notes, &options),
        &["not a checkpoint folder"],
    );

    let (plan, written) = (
        Reshard::new(&source, &taken, &options).unwrap(),
        AtomicU64::new(0),
    );
    plan.write(|bytes| _ = written.fetch_add(bytes, Ordering::Relaxed))
        .unwrap();
    assert_eq!(names(taken.path()), ["model.safetensors"]);
    assert_eq!(written.into_inner(), plan.bytes());
    assert_eq!(names(&inside), names(&fixture("dcp-2x2")));
}

#[test]
fn a_failure_while_writing_leaves_nothing() {
    let (folder, parent) = (copy_of("hf-tiny-llama"), TempDir::new().unwrap());
    let source = Checkpoint::open(&folder).unwrap();
    let plan = Reshard::new(&source, parent.path().join("out"), &degrees("tp 2")).unwrap();
    edit(&tensor_files(&folder)[3], |bytes| bytes.truncate(2000));
    refused(plan.write(|_| {}), &["model-00004"]);
    assert_eq!(names(parent.path()), [""; 0]);
}

#[test]
fn more_ranks_than_files_kept_open() {
    let source = model(Value::Null, &[("w", &[130, 3])]);
    assert_shards(
        &split(split(&source, "fsdp 130"), "fsdp 1"),
        "w",
        0,
        &[Vec::from_iter(0..130)],
    );
}

#[test]
fn a_single_file_is_published_only_when_full() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("w.safetensors");
    let with = |bytes: &[u8]| {
        let mut writer =
            TensorFileWriter::create(&path, [TensorInfo::new("w", Dtype::U8, &[2]).unwrap()])?;
        writer.append("w", bytes).map(|()| writer)
    };
    refused(with(&[1, 2, 3]), &["3 bytes", "2 are left"]);
    refused(with(&[1]).unwrap().finish(), &["never written"]);
    assert_eq!(names(folder.path()), [""; 0]);
    with(&[1, 2]).unwrap().finish().unwrap();
    refused(with(&[3, 4]).unwrap().finish(), &["already exists"]);
    with(&[5, 6]).unwrap().finish_replacing().unwrap();
    assert_eq!(stored(&path, "w").unwrap().1, [5, 6]);
}

#[test]
fn a_folder_that_holds_more_than_a_checkpoint_is_never_replaced() {
    let source = Checkpoint::open(fixture("hf-tiny-llama")).unwrap();
    let mut options = degrees("");
    options.replace = true;
    for stranger in [
        "src/main.rs",
        ".git/HEAD",
        "notes.txt",
        ".env",
        "tokenizer_notes.md",
    ] {
        let taken = copy_of("rank-files-v1");
        let plan = Reshard::new(&source, &taken, &options).unwrap();
        let path = taken.path().join(stranger);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, "years of work").unwrap();
        let named = stranger.split('/').next().unwrap();
        refused(
            Reshard::new(&source, &taken, &options),
            &[named, "not be replaced"],
        );
        // It may also arrive while the output is being written.
        refused(plan.write(|_| {}), &[named]);
        assert!(path.exists());
    }

    let project = TempDir::new().unwrap();
    fs::write(project.path().join("README.md"), "a project").unwrap();
    refused(
        Reshard::new(&source, &project, &options),
        &["not a checkpoint"],
    );
    fs::write(project.path().join("x.safetensors"), "").unwrap();
    refused(
        Reshard::new(&source, &project, &options),
        &["x.safetensors"],
    );

    let two_models = model(Value::Null, &[("w", &[2])]);
    let first = two_models.path().join("model.safetensors");
    fs::copy(first, two_models.path().join("best.safetensors")).unwrap();
    refused(
        Reshard::new(&source, &two_models, &options),
        &["best.safetensors"],
    );
}

#[test]
fn a_damaged_checkpoint_and_an_earlier_output_are_replaced() {
    let folder = copy_of("hf-tiny-llama");
    fs::write(folder.path().join("evaluation.csv"), "copied along").unwrap();
    let taken = split(&folder, "tp 2");
    fs::write(&tensor_files(&taken)[1], "cut short").unwrap();
    fs::write(taken.path().join("tokenizer.json"), "{}").unwrap();
    let mut options = degrees("");
    options.replace = true;
    let source = Checkpoint::open(&folder).unwrap();
    Reshard::new(&source, &taken, &options)
        .unwrap()
        .write(|_| {})
        .unwrap();
    assert_eq!(
        source
            .diff(&Checkpoint::open(&taken).unwrap(), |_| {})
            .unwrap()
            .differences,
        []
    );
}

/// Changes the last byte in place, and sets the time of modification back as `cp -p` might.
fn overwrite(path: &std::path::Path) {
    // File times advance in ticks of up to 10 ms.
    std::thread::sleep(std::time::Duration::from_millis(20));
    let file = fs::File::options().write(true).open(path).unwrap();
    let before = file.metadata().unwrap();
    file.write_all_at(&[0x55], before.len() - 1).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
}

#[test]
fn a_source_that_is_overwritten_meanwhile_is_refused() {
    let folder = model(Value::Null, &[("a", &[4]), ("b", &[4])]);
    let path = &tensor_files(&folder)[0];
    let source = Checkpoint::open(&folder).unwrap();
    let file = TensorFile::open(path).unwrap();
    let parent = TempDir::new().unwrap();
    let plan = Reshard::new(&source, parent.path().join("out"), &degrees("")).unwrap();
    refused(
        plan.write(|_| overwrite(path)),
        &["model.safetensors", "changed"],
    );
    assert_eq!(names(parent.path()), [""; 0]);
    refused(file.read("a", 0, &mut [0; 4]), &["changed"]);
    refused(source.diff(&source, |_| {}), &["changed"]);
}

#[test]
fn a_source_that_is_deleted_meanwhile_is_still_read() {
    let folder = model(Value::Null, &[("a", &[4])]);
    let source = Checkpoint::open(&folder).unwrap();
    let output = TempDir::new().unwrap();
    let plan = Reshard::new(&source, &output, &degrees("")).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(20));
    folder.close().unwrap();
    plan.write(|_| {}).unwrap();
    assert_eq!(
        stored(&tensor_files(&output)[0], "a").unwrap().1,
        numbered(4)
    );
}

fn mode_of(path: impl AsRef<std::path::Path>) -> u32 {
    path.as_ref().metadata().unwrap().mode() & 0o7777
}

fn set_mode(path: impl AsRef<std::path::Path>, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_destination_keeps_its_mode_and_its_group() {
    let source = Checkpoint::open(fixture("hf-tiny-llama")).unwrap();
    for (mode, processes) in [
        (0o700, None),
        (0o2770, None),
        (0o2750, Processes::new(0, 2).ok()),
    ] {
        let taken = TempDir::new().unwrap();
        // Only root, or a member of several groups, can give the folder another one.
        let others = rustix::process::getgroups().unwrap().into_iter();
        for group in others.map(|group| group.as_raw()).chain([4242]) {
            let _ = std::os::unix::fs::chown(&taken, None, Some(group));
        }
        set_mode(&taken, mode);
        let group = taken.path().metadata().unwrap().gid();
        let mut options = degrees("tp 2");
        options.processes = processes;
        options.replace = true;
        for _ in 0..2 {
            Reshard::new(&source, &taken, &options)
                .unwrap()
                .write(|_| {})
                .unwrap();
            assert_eq!(mode_of(&taken), mode);
            assert_eq!(taken.path().metadata().unwrap().gid(), group);
            let file = tensor_files(&taken)[0].metadata().unwrap();
            assert!(mode & 0o2000 == 0 || file.gid() == group);
        }
    }
}

#[test]
fn private_weights_stay_private_even_while_they_are_written() {
    let (folder, parent) = (model(Value::Null, &[("a", &[4])]), TempDir::new().unwrap());
    set_mode(&folder, 0o755);
    set_mode(&tensor_files(&folder)[0], 0o600);
    let (source, output) = (
        Checkpoint::open(&folder).unwrap(),
        parent.path().join("out"),
    );
    let hidden_folder_is_closed = |_| {
        let hidden = &names(parent.path())[0];
        assert_eq!(mode_of(parent.path().join(hidden)) & 0o077, 0);
    };
    let mut options = degrees("");
    Reshard::new(&source, &output, &options)
        .unwrap()
        .write(hidden_folder_is_closed)
        .unwrap();
    assert_eq!(
        [mode_of(&output), mode_of(&tensor_files(&output)[0])],
        [0o700, 0o600]
    );

    // What replaces a private file is private too, whatever its source.
    set_mode(&output, 0o755);
    set_mode(&tensor_files(&folder)[0], 0o644);
    options.replace = true;
    let source = Checkpoint::open(&folder).unwrap();
    Reshard::new(&source, &output, &options)
        .unwrap()
        .write(|_| {})
        .unwrap();
    assert_eq!(
        [mode_of(&output), mode_of(&tensor_files(&output)[0])],
        [0o755, 0o600]
    );
}
