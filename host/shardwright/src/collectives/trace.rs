//! A schedule's timeline in the Chrome trace format: a process for each rank, a thread for each stream.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::json;
use shardwright_config_io::ClusterConfig;
use shardwright_cost_model::transfer_time;
use shardwright_det_pipeline::LoweredListing;
use shardwright_det_pipeline::lowered::EXCHANGE_STREAM;
use shardwright_topology::Bytes;

use super::steps::in_words;
use crate::output::write_whole;

pub fn write(
    path: &Path,
    listing: &LoweredListing,
    cluster: &ClusterConfig,
    only_rank: Option<u32>,
) -> anyhow::Result<()> {
    let (job, machine) = (listing.job(), cluster.cluster().machine());
    let shape = job.shape();
    let transfer_seconds =
        |from, to, bytes| transfer_time(machine, &shape, from, to, Bytes(bytes)).0;
    let memory = cluster.cluster().device().memory_bandwidth();
    let spans = listing.timeline(transfer_seconds, |bytes| memory.time_for(Bytes(bytes)).0)?;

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
            let (rank, step) = (
                span.rank,
                &listing.ranks[span.rank as usize].stages[span.stage][span.step],
            );
            let naming = |what, name: String| json!({ "ph": "M", "name": what, "pid": rank, "tid": step.stream, "args": { "name": name } });
            if named_ranks.insert(rank) {
                event(naming(
                    "process_name",
                    format!(
                        "rank {rank} (server {})",
                        shape.server_of(rank).unwrap_or(0)
                    ),
                ))?;
            }
            if named_lanes.insert((rank, step.stream)) {
                let work = if step.stream == EXCHANGE_STREAM {
                    "exchanges"
                } else {
                    "additions"
                };
                event(naming(
                    "thread_name",
                    format!("stream {}: {work}", step.stream),
                ))?;
            }
            // Whole nanoseconds, which is what viewers keep, so that neighbours never seem to overlap.
            let [start, end] =
                [span.start_seconds, span.end_seconds].map(|seconds| (seconds * 1e9).round());
            let (verb, lines) = in_words(&step.action);
            event(json!({
                "ph": "X", "name": verb, "pid": rank, "tid": step.stream, "ts": start / 1e3, "dur": (end - start) / 1e3,
                "args": { "stage": span.stage, "step": span.step, "regions": lines },
            }))?;
        }
        writeln!(file, "\n]}}")
    })?;
    Ok(())
}
