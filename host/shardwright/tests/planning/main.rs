//! `plan`, `estimate`, `calibrate`, `clusters` and `serving`, run as a user runs them.

mod estimating;
mod planning;
mod serving;

use std::ffi::OsStr;

use serde_json::Value;

struct Outcome {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Outcome {
    #[track_caller]
    fn json_lines(&self, status: i32) -> Vec<Value> {
        assert_eq!(self.status, status, "{}", self.stderr);
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    #[track_caller]
    fn json(&self, status: i32) -> Value {
        let [only] = <[Value; 1]>::try_from(self.json_lines(status)).unwrap();
        only
    }

    #[track_caller]
    fn assert_refused(&self, cause: &str) {
        assert!(
            self.status == 2 && self.stdout.is_empty() && self.stderr.contains(cause),
            "{}: {}",
            self.status,
            self.stderr
        );
    }
}

/// Runs the words of `line`, and then some paths, in the folder of examples.
fn shardwright(line: &str, paths: &[&dyn AsRef<OsStr>]) -> Outcome {
    let output = std::process::Command::new(env!("CARGO_BIN_EXE_shardwright"))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples"))
        .args(line.split_whitespace())
        .args(paths)
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome {
        status: output.status.code().unwrap(),
        stdout,
        stderr,
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}
