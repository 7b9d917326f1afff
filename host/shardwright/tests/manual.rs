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
            root.join("ARCHITECTURE.md"),
            root.join("CONTRIBUTING.md"),
            root.join("CHANGELOG.md"),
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
        let links = text.split("](").skip(1);
        let links = links.filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => page.clone(),
                file => page.with_file_name(file),
            };
            let is_there =
                target.exists() && (anchor.is_empty() || anchors(&target).contains(&anchor.into()));
            assert!(is_there, "{}: {link}", page.display());
        }
    }
}

/// The names that GitHub gives a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let text = std::fs::read_to_string(page).unwrap();
    let headings = text.lines().filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let mut words = heading.trim_start_matches('#').trim().to_lowercase();
        words.retain(|c| c.is_alphanumeric() || " -_".contains(c));
        words.replace(' ', "-")
    };
    headings.map(anchor).collect()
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
