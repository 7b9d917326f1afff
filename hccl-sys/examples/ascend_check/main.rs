//! Compares the bits and the speed of our all-reduce with HCCL's own, on this machine's NPUs.
//!
//! `cargo run --release -p hccl-sys --features schedule --example ascend_check -- --help`

#![allow(unsafe_code, reason = "opening a library runs its code")]

mod cases;
mod inputs;
mod measure;
mod report;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::Duration;

use clap::Parser;
use hccl_sys::schedule::{Communicator, Config, Determinism, Device, Error};
use hccl_sys::{HcclRootInfo, Library};
use serde_json::json;
use shardwright_det_pipeline::{Order, Shape};

use cases::Round;
use measure::{Finding, measure};
use report::Row;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Checks our all-reduce against the promised bits, and times it beside HcclAllReduce. Exits with 1 if a bit is wrong.
#[derive(Parser)]
pub struct Args {
    /// The folder of libhccl.so [default: search]
    #[arg(long)]
    library: Option<PathBuf>,
    /// Devices in each server, a thread each [default: all]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=64))]
    per_server: Option<u32>,
    /// Servers in the job; start this program on each
    #[arg(long, default_value_t = 1, requires = "rank_table")]
    servers: u32,
    /// Which of them this is, in rank order
    #[arg(long, default_value_t = 0)]
    server: u32,
    /// The job's rank table
    #[arg(long)]
    rank_table: Option<PathBuf>,
    /// Elements in each message
    #[arg(long, value_delimiter = ',', default_value = "1024,262144,4194304")]
    elements: Vec<u32>,
    /// Timed calls of each kind
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(1..))]
    repeats: u32,
    /// Add in HCCL's order, and ask HCCL for its strict mode
    #[arg(long)]
    hccl_order: bool,
    /// The size of the one large message, which takes up to four times that of a device; 0 leaves it out
    #[arg(long, default_value_t = 4352)]
    large_mib: u32,
    /// Where the JSON report goes [default: ascend-check-SERVER.json]
    #[arg(long)]
    report: Option<PathBuf>,
}

impl Args {
    fn order(&self) -> Order {
        if self.hccl_order {
            Order::Hccl
        } else {
            Order::Canonical
        }
    }
}

/// What the ranks of this server share in one round.
struct Server<'a> {
    args: &'a Args,
    library: &'a Library,
    shape: Shape<'a>,
    round: &'a Round,
    root: OnceLock<Result<HcclRootInfo, String>>,
}

impl Server<'_> {
    fn join(&self, device: &Device, local: u32) -> Result<Communicator, Failure> {
        let rank = self.shape.ranks_of(self.args.server).start + local;
        let mut config = Config::default().with_name(format!(
            "ascend_check_{}",
            self.round.name.replace(' ', "_")
        ));
        if self.args.hccl_order {
            config = config.with_determinism(Determinism::Strict);
        }
        if let Some(retry) = self.round.retry {
            config = config.with_retry(retry);
        }
        if let Some(table) = &self.args.rank_table {
            return Ok(Communicator::from_rank_table(device, table, rank, &config)?);
        }
        let root = self
            .root
            .get_or_init(|| device.root_info().map_err(|error| error.to_string()));
        Ok(Communicator::from_root_info(
            device,
            &root.clone()?,
            rank,
            self.shape.ranks(),
            &config,
        )?)
    }

    /// A failure keeps the `findings` before it.
    fn one_rank(&self, local: u32, findings: &mut Vec<Finding>) -> Result<(), Failure> {
        let device = Device::open(self.library, local)?;
        device.set_timeout(Duration::from_secs(120));
        let mut world = self.join(&device, local)?;
        for &case in &self.round.cases {
            findings.push(measure(
                case,
                self.args.order(),
                self.shape,
                &device,
                &mut world,
            )?);
        }
        Ok(())
    }

    /// The cases that all ranks finished, and why any did not finish the rest.
    fn run(&self) -> (Vec<Row>, Vec<(u32, Failure)>) {
        let mut ranks: Vec<Vec<Finding>> = self.shape.ranks_of(0).map(|_| Vec::new()).collect();
        let failures = std::thread::scope(|scope| {
            let start =
                |(local, findings)| (local, scope.spawn(move || self.one_rank(local, findings)));
            let threads: Vec<_> = (0..).zip(&mut ranks).map(start).collect();
            let failed = threads
                .into_iter()
                .filter_map(|(local, thread)| Some((local, thread.join().unwrap().err()?)));
            failed.collect()
        });
        let rows = self
            .round
            .cases
            .iter()
            .enumerate()
            .map_while(|(place, &case)| {
                let findings: Option<Vec<_>> =
                    ranks.iter().map(|findings| findings.get(place)).collect();
                Some(Row::new(case, &findings?))
            });
        (rows.collect(), failures)
    }
}

/// Whether a round was refused only because this HCCL cannot set retry for one communicator.
fn is_too_old(round: &Round, rows: &[Row], failures: &[(u32, Failure)]) -> bool {
    let is_refusal = |(_, failure): &(u32, Failure)| {
        matches!(failure.downcast_ref(), Some(Error::Invalid { .. }))
    };
    round.retry.is_some() && rows.is_empty() && failures.iter().all(is_refusal)
}

/// Prints the table, writes the report, and says whether all our bits were right.
pub fn check(args: &Args, out: &mut impl Write) -> Result<bool, Failure> {
    // SAFETY: the user has CANN installed, or names its folder.
    let library = &unsafe {
        args.library
            .as_ref()
            .map_or_else(|| Library::open(), |folder| Library::open_in(folder))
    }?;
    let present = Device::count(library)?;
    let devices = args.per_server.unwrap_or(present);
    if devices > present || args.server >= args.servers {
        return Err(format!(
            "this machine has {present} devices, and --server must be below --servers"
        )
        .into());
    }
    let shape = Shape::new(args.servers, devices)?;
    let path = args
        .report
        .clone()
        .unwrap_or_else(|| format!("ascend-check-{}.json", args.server).into());
    let mut report = json!({
        "machine": report::machine(&Device::open(library, 0)?),
        "servers": args.servers,
        "devices_per_server": devices,
        "server": args.server,
        "order": args.order().name(),
        "rounds": {},
    });
    writeln!(
        out,
        "{} × {devices} devices; each figure is the worst of this server's ranks",
        args.servers
    )?;
    writeln!(out, "{}", report::HEADING)?;
    let (mut is_right, mut first_failure) = (true, None);
    for round in &cases::rounds(args) {
        let (rows, failures) = Server {
            args,
            library,
            shape,
            round,
            root: OnceLock::new(),
        }
        .run();
        let errors: Vec<_> = failures
            .iter()
            .map(|(local, failure)| format!("device {local}: {failure}"))
            .collect();
        writeln!(out, "# {}", round.name)?;
        rows.iter().try_for_each(|row| row.print(out))?;
        errors
            .iter()
            .take(1)
            .try_for_each(|error| writeln!(out, "{error}"))?;
        is_right &= rows.iter().all(Row::is_right);
        if !is_too_old(round, &rows, &failures) {
            first_failure = first_failure.or(errors.first().cloned());
        }
        // A later round may hang the machine, so the report is written after each.
        let cases: Vec<_> = rows.iter().map(Row::to_json).collect();
        report["rounds"][round.name] = json!({ "cases": cases, "errors": errors });
        std::fs::write(&path, format!("{report:#}\n"))
            .map_err(|cause| format!("{}: {cause}", path.display()))?;
    }
    writeln!(out, "The report is in {}.", path.display())?;
    match first_failure {
        _ if !is_right => writeln!(out, "Some of our bits are WRONG.")?,
        Some(failure) => return Err(failure.into()),
        None => writeln!(out, "All our bits are as promised.")?,
    }
    Ok(is_right)
}

#[allow(dead_code, reason = "a test includes this file for `check`")]
fn main() -> ExitCode {
    match check(&Args::parse(), &mut std::io::stdout()) {
        Ok(is_right) => ExitCode::from(u8::from(!is_right)),
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(2)
        }
    }
}
