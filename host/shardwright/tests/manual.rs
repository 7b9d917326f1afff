//! Runs every shell block of the README and the manual, each page in a folder of its own.
#![cfg(unix)]

use std::path::{Path, PathBuf};
use std::process::Command;

/// `cargo run` stands for the binary under test. `cargo xtask ci` is what runs this test.
const PRELUDE: &str = r#"set -euo pipefail
shardwright() { "$BINARY" "$@"; }
cargo() {
    if [ "$*" = "xtask ci" ]; then return; fi
    [ "$1 $2 $3" = "run --release --" ] && shardwright "${@:4}"
}
cp -R "$ROOT/examples" .
"#;

fn pages(root: &Path) -> Vec<PathBuf> {
    let manual = std::fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let manual = manual.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    manual
        .chain([
            root.join("README.md"),
            root.join("host/shardwright/README.md"),
        ])
        .collect()
}

#[test]
fn every_command_in_the_manual_succeeds() {
    let (root, mut blocks_run) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."), 0);
    for page in pages(&root) {
        let text = std::fs::read_to_string(&page).unwrap();
        let blocks: Vec<&str> = text
            .split("```sh\n")
            .skip(1)
            .map(|rest| rest.split("```").next().unwrap())
            .collect();
        let folder = tempfile::tempdir().unwrap();
        let mut bash = Command::new("bash");
        bash.arg("-xc")
            .arg(PRELUDE.to_owned() + &blocks.concat())
            .current_dir(&folder);
        let output = bash
            .env("BINARY", env!("CARGO_BIN_EXE_shardwright"))
            .env("ROOT", &root)
            .output()
            .unwrap();
        assert!(
            output.status.success(),
            "{}:\n{}",
            page.display(),
            String::from_utf8_lossy(&output.stderr)
        );
        blocks_run += blocks.len();
    }
    assert!(blocks_run > 5);
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    for page in pages(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")) {
        let text = std::fs::read_to_string(&page).unwrap();
        let targets = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.contains("://")) {
            assert!(
                page.parent().unwrap().join(target).exists(),
                "{}: {target}",
                page.display()
            );
        }
    }
}

#[test]
fn completions_cover_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        let output = Command::new(env!("CARGO_BIN_EXE_shardwright"))
            .args(["completions", shell])
            .output()
            .unwrap();
        let script = String::from_utf8(output.stdout).unwrap();
        assert!(
            script.contains("reshard") && script.contains("per-server"),
            "{shell}"
        );
    }
}
