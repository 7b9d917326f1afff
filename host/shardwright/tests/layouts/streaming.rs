//! Long output is written as it is made, and names in it stay names.

use std::fs;
use std::io::Read;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::{BINARY, Scratch};

/// Gathering what any of these prints would pass the limit on memory. It must also
/// stop once the reader has seen enough.
#[cfg(target_os = "linux")]
#[test]
fn huge_output_starts_at_once_in_little_memory() {
    for words in [
        "groups --devices 16777216 --tp 8 --pp 16 --all",
        "groups --devices 1048576 --tp 8 --pp 16 --json",
        "schedule all-reduce --servers 100 --per-server 8 --elements 1000000 --json",
    ] {
        let mut child = Command::new("sh")
            .arg("-c")
            .arg(format!("ulimit -d 30000 && exec \"$0\" {words}"))
            .arg(BINARY)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let start = child
            .stdout
            .take()
            .unwrap()
            .read_exact(&mut vec![0; 2 << 20]);
        assert!(child.wait().unwrap().success() && start.is_ok(), "{words}");
    }
}

#[test]
fn a_stored_schedule_past_a_limit_is_refused() {
    let scratch = Scratch::new();
    let mut stored = scratch.json("schedule all-reduce --ranks 2 --elements 8 --leaves 4");
    stored["job"]["leaf_ends"] = json!([2, 4_000_000_000u32]);
    fs::write(scratch.path("steps.json"), stored.to_string()).unwrap();
    scratch.refuses("schedule --load steps.json", "4000000000 leaves");

    let sparse = fs::File::create(scratch.path("steps.json")).unwrap();
    sparse.set_len((1 << 30) + 1).unwrap();
    scratch.refuses("schedule --load steps.json", "larger than 1.00 GiB");
}

#[test]
fn names_cannot_reorder_text_or_start_a_line() {
    let name = "a\u{202e}b\u{2028}c\nd\u{85}é";
    let scratch = Scratch::new();
    let header = json!({name: {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).to_string();
    let length = (header.len() as u64).to_le_bytes();
    fs::write(
        scratch.path("t.safetensors"),
        [&length, header.as_bytes(), &[0]].concat(),
    )
    .unwrap();

    let escaped = r"a\u{202e}b\u{2028}c\nd\u{85}é";
    assert!(scratch.text("inspect t.safetensors").contains(escaped));
    scratch.refuses(&format!("groups --layout {name}"), escaped);
    let raw = scratch.text("inspect t.safetensors --json");
    assert!(raw.contains(r"a\u202eb\u2028c\nd\u0085é"), "{raw}");
    assert!(scratch.json("inspect t.safetensors")["tensors"][name].is_object());
}
