//! Finding the libraries, and the example that owners of NPUs run.

use clap::Parser;
use hccl_sys::Library;

use serde_json::Value;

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
fn ascend_check_passes_a_sound_device_and_fails_faulty_ones() {
    let stand_in = StandIn::new();
    let path = stand_in.folder.path().join("report.json");
    let run = |more: &[&str]| {
        let [library, report] = [stand_in.folder.path(), &path].map(|path| path.to_str().unwrap());
        let flags = [
            "",
            "--library",
            library,
            "--report",
            report,
            "--per-server=6",
            "--elements=100",
            "--repeats=2",
        ];
        let outcome = check(&Args::parse_from(flags.iter().chain(more)), &mut Vec::new());
        stand_in.clean();
        let report: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        (outcome.map_err(|error| error.to_string()), report)
    };
    let wrong = |case: &Value| ["ours", "hccl"].map(|whose| case[whose]["differing_elements"] != 0);

    let (outcome, report) = run(&["--large-mib=1"]);
    let cases = |round: &str| report["rounds"][round]["cases"].as_array().unwrap();
    assert_eq!(
        (outcome, &report["machine"]["chip"]),
        (Ok(true), &"Ascend910B3".into())
    );
    assert_eq!(
        ["as configured", "retry on", "retry off", "large"].map(|round| cases(round).len()),
        [10, 2, 1, 1]
    );
    // The stand-in's own all-reduce adds from left to right.
    assert_eq!(wrong(&cases("large")[0]), [false, true]);
    assert_eq!(
        cases("retry off")[0]["ours"]["sha256"],
        cases("as configured")[0]["ours"]["sha256"]
    );

    stand_in.set(c"old config", 1);
    let (outcome, report) = run(&["--large-mib=0", "--hccl-order"]);
    assert_eq!(outcome, Ok(true));
    assert!(
        report["rounds"]["retry on"]["errors"][0]
            .to_string()
            .contains("too old")
    );

    stand_in.set(c"wrong sums", 1);
    assert_eq!(run(&["--large-mib=0"]).0, Ok(false));

    // An adder that saturates although the runtime denies it is wrong only on overflow and NaNs.
    stand_in.set(c"hidden saturation", 1);
    let (outcome, report) = run(&["--large-mib=0"]);
    assert_eq!(outcome, Ok(false));
    for case in report["rounds"]["as configured"]["cases"]
        .as_array()
        .unwrap()
    {
        assert_eq!(wrong(case)[0], case["values"] != "ordinary", "{case}");
    }
}
