//! `schedule`, `sum` and `bench`.

use std::sync::atomic::{AtomicU64, Ordering};

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;
use shardwright_commands::{Caller, Collector, Error, Remark, Threads, bench, schedule, sum};
use shardwright_reshard_io::{Dtype, TensorFile, TensorFileWriter, TensorInfo};

use crate::request;

proptest! {
    #![proptest_config(crate::seeded(40))]

    #[test]
    fn steps_made_rank_by_rank_are_those_that_were_proven(
        collective in select(&["all-reduce", "reduce-scatter", "all-gather", "broadcast", "all-to-all"][..]),
        transport in select(&["messages", "fused", "shared", "staged"][..]),
        per_server in prop::collection::vec(1..4, 1..4),
        elements in 0..5000,
        scratch in select(&["8k", "1M"][..]),
    ) {
        let keywords = |verify| json!({"collective": collective, "transport": transport, "per_server": per_server,
            "elements": elements, "scratch": scratch, "verify": verify});
        let [lazy, proven] = [false, true].map(|verify| json!(schedule(&request(keywords(verify))).unwrap()));
        prop_assert_eq!(&proven["verified"], true);
        prop_assert_eq!(lazy["ranks"].as_array().unwrap().len() as i32, per_server.iter().sum::<i32>());
        prop_assert_eq!(&lazy["ranks"], &proven["ranks"]);
    }
}

/// Adds up the bytes that are announced, and those that are done.
#[derive(Default)]
struct Counter {
    total: AtomicU64,
    done: AtomicU64,
}

impl Caller for Counter {
    fn remark(&self, _: Remark) {}

    fn progress(&self, total_bytes: u64) -> Box<dyn Fn(u64) + Sync + '_> {
        self.total.fetch_add(total_bytes, Ordering::Relaxed);
        Box::new(|bytes| _ = self.done.fetch_add(bytes, Ordering::Relaxed))
    }
}

#[test]
fn a_sum_reports_its_progress_and_a_stopped_one_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let files = [1u8, 2, 4].map(|value| {
        let path = folder.path().join(value.to_string());
        let mut file =
            TensorFileWriter::create(&path, [TensorInfo::new("w", Dtype::U8, &[2]).unwrap()])
                .unwrap();
        file.append("w", &[value, 10 * value]).unwrap();
        file.finish_replacing().unwrap();
        path
    });
    let output = folder.path().join("sum");
    let request = request(json!({"files": files, "output": output, "ranks": 2}));

    let stopped = Collector::default();
    stopped.stop_flag().unwrap().store(true, Ordering::Relaxed);
    assert!(matches!(
        sum(&request, &Threads, &stopped),
        Err(Error::Stopped)
    ));
    assert_eq!(folder.path().read_dir().unwrap().count(), files.len());

    let counter = Counter::default();
    let report = sum(&request, &Threads, &counter).unwrap().unwrap();
    assert_eq!((report.tensors, report.leaves), (1, 3));
    assert_eq!(
        (counter.total.into_inner(), counter.done.into_inner()),
        (2, 2)
    );
    let mut result = [0; 2];
    TensorFile::open(&output)
        .unwrap()
        .read("w", 0, &mut result)
        .unwrap();
    assert_eq!(result, [7, 70]);
}

#[test]
fn a_benchmark_checks_its_bits_and_its_sizes() {
    let run = |bytes| {
        let keywords =
            json!({"collective": "all-reduce", "ranks": 2, "bytes": bytes, "no_pin": true});
        bench(&request(keywords), &Threads)
    };
    let timings = run("4k").unwrap().unwrap().timings;
    assert_eq!(
        (timings.len(), timings[0].bytes, timings[0].wrong),
        (1, 4096, 0)
    );
    assert!(matches!(run("3"), Err(Error::Invalid(_))));
}
