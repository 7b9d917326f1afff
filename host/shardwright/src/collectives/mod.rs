//! `schedule`, `sum` and `bench`: their reports for people, and the processes that run them.

mod backend;
pub mod schedule;
mod workers;

use std::io::Write;

use shardwright_commands::{BenchRequest, SumRequest, Timing, bench, sum};
use shardwright_topology::Bytes;

use crate::output::{Answer, Output, printable};
use crate::terminal::Terminal;
use backend::Backend;
pub use workers::AGAIN;

#[derive(clap::Args)]
pub struct SumArgs {
    #[command(flatten)]
    request: SumRequest,
    /// What the ranks are
    #[arg(long, value_enum, default_value_t)]
    backend: Backend,
}

impl SumArgs {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        if let Some(report) = sum(&self.request, &self.backend, &Terminal)? {
            let (op, order) = (self.request.reduce.op, self.request.reduce.order);
            let path = printable(&self.request.output.unwrap_or_default().to_string_lossy());
            out.report(&report, |out| {
                writeln!(
                    out,
                    "{op} of {} files on {}, in the {order} order",
                    report.leaves, report.shape
                )?;
                writeln!(out, "{}  {path}", report.sha256)
            })?;
        }
        Ok(Answer::Yes)
    }
}

#[derive(clap::Args)]
pub struct BenchArgs {
    #[command(flatten)]
    request: BenchRequest,
    /// What the ranks are
    #[arg(long, value_enum, default_value_t)]
    backend: Backend,
}

impl BenchArgs {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let Some(report) = bench(&self.request, &self.backend)? else {
            return Ok(Answer::Yes);
        };
        if out.wants_json() {
            report
                .timings
                .iter()
                .try_for_each(|timing| out.json(timing))?;
        } else {
            let dtype = report.dtype;
            let shape = &report.shape;
            let simd = self.request.ranks.simd();
            writeln!(
                out,
                "{dtype} on {shape}, {simd} kernels, checked against a scalar oracle\n"
            )?;
            let cells = |timing: &Timing| {
                vec![
                    Bytes(timing.bytes).to_string(),
                    format!("{:.2} µs", timing.seconds * 1e6),
                    format!("{:.2} GB/s", timing.bus_gb_per_s),
                    timing.wrong.to_string(),
                ]
            };
            let header = ["size", "time", "bus bandwidth", "wrong elements"];
            out.table(&header, report.timings.iter().map(cells))?;
        }
        Ok(report.timings.iter().all(|timing| timing.wrong == 0).into())
    }
}
