//! Finding the libraries, and the example that owners of NPUs run.

use clap::Parser;
use hccl_sys::Library;

use crate::ascend_check::{Args, check};
use crate::harness::StandIn;

#[test]
fn a_missing_library_or_symbol_says_where_it_was_sought() {
    let empty = tempfile::tempdir().unwrap();
    // SAFETY: there is nothing to open.
    let error = unsafe { Library::open_in(empty.path()) }
        .unwrap_err()
        .to_string();
    for name in ["libhccl.so", "libacl_rt.so", "libascendcl.so"] {
        assert!(
            error.contains(empty.path().join(name).to_str().unwrap()),
            "{error}"
        );
    }
    let old = StandIn::with(&["libascendcl.so"], None);
    // SAFETY: the function does not exist.
    let error = unsafe { old.library.HcclGetRootInfoScalable(std::ptr::null_mut()) }
        .unwrap_err()
        .to_string();
    assert!(
        error.starts_with("HcclGetRootInfoScalable is not in ") && error.contains("libascendcl.so"),
        "{error}"
    );
}

#[test]
fn the_stand_in_has_the_symbols_of_the_real_libraries() {
    let abi: serde_json::Value =
        serde_json::from_str(include_str!("../../../tests/vectors/hccl_abi.json")).unwrap();
    let stand_in = StandIn::new();
    for function in abi["functions"].as_array().unwrap() {
        assert_eq!(
            stand_in.library.has(function["name"].as_str().unwrap()),
            !function["library"].is_null(),
            "{function}"
        );
    }
}

#[test]
fn ascend_check_passes_a_sound_device_and_fails_a_faulty_one() {
    let stand_in = StandIn::new();
    let run = |more: &[&str]| {
        let flags = [
            "",
            "--library",
            stand_in.folder.path().to_str().unwrap(),
            "--per-server=6",
            "--elements=100",
            "--repeats=2",
        ];
        let mut out = Vec::new();
        let is_right = check(&Args::parse_from(flags.iter().chain(more)), &mut out).unwrap();
        stand_in.clean();
        let out = String::from_utf8(out).unwrap();
        let row: Vec<_> = out
            .lines()
            .find(|line| line.starts_with("f32"))
            .unwrap()
            .split_whitespace()
            .collect();
        (is_right, row[3] == "0", row[4] == "0")
    };
    // The stand-in's own all-reduce adds from left to right.
    assert_eq!([run(&[]), run(&["--hccl-order"])], [(true, true, false); 2]);
    stand_in.set(c"wrong sums", 1);
    assert_eq!(run(&[]), (false, false, false));
}
