//! One saved layout through every command that takes it, and output that is too large to hold.
#![cfg(unix)]

mod saved;
mod streaming;

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

const BINARY: &str = env!("CARGO_BIN_EXE_shardwright");

/// A scratch folder in which `examples` leads to the project's.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples");
        std::os::unix::fs::symlink(examples, folder.path().join("examples")).unwrap();
        Self(folder)
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, words: &str) -> Output {
        let mut command = Command::new(BINARY);
        command.args(words.split(' ')).current_dir(&self.0);
        command.output().unwrap()
    }

    #[track_caller]
    fn text(&self, words: &str) -> String {
        let output = self.run(words);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{words}: {message}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{words} --json"))).unwrap()
    }

    #[track_caller]
    fn refuses(&self, words: &str, cause: &str) {
        let output = self.run(words);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && message.contains(cause) && output.stdout.is_empty(),
            "{words}: {message}"
        );
    }
}
