//! A schedule's timeline in the Chrome trace format: a process for each rank, a thread for each stream.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;
use shardwright_config_io::ClusterConfig;
use shardwright_config_io::output::write_whole;
use shardwright_cost_model::transfer_time;
use shardwright_det_pipeline::LoweredListing;
use shardwright_det_pipeline::lowered::{Action, Direction, EXCHANGE_STREAM, Transfer};
use shardwright_topology::Bytes;

use crate::Error;

/// An action in words: its verb, and a line for each thing that it does.
pub fn describe_action(action: &Action<Vec<Transfer>>) -> (&'static str, Vec<String>) {
    match action {
        Action::Exchange(transfers) => {
            let line = |transfer: &Transfer| match transfer.direction {
                Direction::Send => format!("{} to rank {}", transfer.region, transfer.peer),
                Direction::Receive => format!("{} from rank {}", transfer.region, transfer.peer),
            };
            ("exchange", transfers.iter().map(line).collect())
        }
        Action::Copy { source, target } => ("copy", vec![format!("{target} = {source}")]),
        Action::Combine { source, target } => ("combine", vec![format!("{target} += {source}")]),
        Action::Convert { source, target } => ("convert", vec![format!("{target} = {source}")]),
        Action::Finish {
            source,
            target,
            divisor,
        } => {
            let division = divisor
                .map(|divisor| format!(" / {divisor}"))
                .unwrap_or_default();
            ("finish", vec![format!("{target} = {source}{division}")])
        }
    }
}

pub(crate) fn write(
    path: &Path,
    listing: &LoweredListing,
    cluster: &ClusterConfig,
    only_rank: Option<u32>,
) -> Result<(), Error> {
    let job = listing.job();
    let machine = cluster.cluster().machine();
    let shape = job.shape();
    let transfer_seconds =
        |from, to, bytes| transfer_time(machine, &shape, from, to, Bytes(bytes)).0;
    let memory = cluster.cluster().device().memory_bandwidth();
    let spans = listing
        .timeline(transfer_seconds, |bytes| memory.time_for(Bytes(bytes)).0)
        .map_err(|flaw| Error::Invalid(flaw.to_string()))?;

    write_whole(path, |file| {
        write!(
            file,
            r#"{{"displayTimeUnit":"ns","otherData":{},"traceEvents":["#,
            json!({ "cluster": cluster.name() })
        )?;
        let mut separator = "\n";
        let mut event = |event: serde_json::Value| {
            write!(file, "{}{event}", std::mem::replace(&mut separator, ",\n"))
        };
        let (mut named_ranks, mut named_lanes) = (BTreeSet::new(), BTreeSet::new());
        for span in spans
            .iter()
            .filter(|span| only_rank.is_none_or(|rank| rank == span.rank))
        {
            let rank = span.rank;
            let step = &listing.ranks[rank as usize].stages[span.stage][span.step];
            let stream = step.stream;
            let naming = |what, name| {
                let args = json!({"name": name});
                json!({"ph": "M", "name": what, "pid": rank, "tid": stream, "args": args})
            };
            if named_ranks.insert(rank) {
                let server = shape.server_of(rank).unwrap_or(0);
                event(naming(
                    "process_name",
                    format!("rank {rank} (server {server})"),
                ))?;
            }
            if named_lanes.insert((rank, stream)) {
                let work = if stream == EXCHANGE_STREAM {
                    "exchanges"
                } else {
                    "additions"
                };
                event(naming("thread_name", format!("stream {stream}: {work}")))?;
            }
            // Whole nanoseconds, which is what viewers keep, so that neighbours never seem to overlap.
            let [start, end] =
                [span.start_seconds, span.end_seconds].map(|seconds| (seconds * 1e9).round());
            let (verb, lines) = describe_action(&step.action);
            event(json!({
                "ph": "X", "name": verb, "pid": rank, "tid": stream,
                "ts": start / 1e3, "dur": (end - start) / 1e3,
                "args": { "stage": span.stage, "step": span.step, "regions": lines },
            }))?;
        }
        writeln!(file, "\n]}}")
    })
    .map_err(Error::on_file("write", path))
}
