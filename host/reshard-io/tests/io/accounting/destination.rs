//! What `--force` keeps, and who may read a copy.

use std::os::unix::fs::{MetadataExt, PermissionsExt};

use super::*;

#[test]
fn force_keeps_a_models_card_code_and_tokenizer() {
    let own = [
        "README.md",
        "modeling_mine.py",
        "tokenizer.json",
        "additional_chat_templates/a.jinja",
    ];
    let mut options = degrees("tp 2");
    options.replace = true;
    let force = |source: &Path, taken: &TempDir| {
        Reshard::new(&Checkpoint::open(source)?, taken, &options)?.write(|_| {})
    };
    let taken = llama_with(&own);
    force(&fixture("hf-tiny-llama"), &taken).unwrap();
    assert_eq!(tensor_files(&taken).len(), 2);
    assert!(
        own.iter()
            .all(|name| fs::read_to_string(taken.path().join(name)).unwrap() == *name)
    );
    refused(
        force(llama_with(&["tokenizer.model"]).path(), &taken),
        &["tokenizer.json of another tokenizer"],
    );

    let data = TempDir::new().unwrap();
    save(
        &data.path().join("labels.safetensors"),
        &[("labels", Dtype::U8, &[4])],
    );
    refused(
        force(&fixture("hf-tiny-llama"), &data),
        &["labels.safetensors"],
    );
}

#[test]
fn a_copy_is_as_private_and_as_runnable_as_its_original() {
    let folder = llama_with(&["secret/notes.txt", "run.sh"]);
    for (name, mode) in [("", 0o755), ("secret", 0o700), ("run.sh", 0o755)] {
        fs::set_permissions(folder.path().join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    let output = split(&folder, "");
    let mode = |name| output.path().join(name).metadata().unwrap().mode();
    assert_eq!(
        [mode("secret/notes.txt") & 0o077, mode("run.sh") & 0o100],
        [0, 0o100]
    );
}

#[test]
fn a_source_that_one_group_may_read_is_not_opened_to_another() {
    let folder = model(json!(null), &[("w", &[2])]);
    let others = rustix::process::getgroups().unwrap().into_iter();
    for group in others.map(|group| group.as_raw()).chain([4242]) {
        let _ = std::os::unix::fs::chown(&folder, None, Some(group));
    }
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o750)).unwrap();
    let file = tensor_files(split(&folder, "").keep())[0].clone();
    let found = file.metadata().unwrap();
    fs::remove_dir_all(file.parent().unwrap()).unwrap();
    assert_eq!(
        [found.gid(), found.mode() & 0o007],
        [folder.path().metadata().unwrap().gid(), 0]
    );
}
