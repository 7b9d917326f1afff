//! Compares the bits and the speed of our all-reduce with HCCL's own, on this machine's NPUs.
//!
//! `cargo run --release -p hccl-sys --features schedule --example ascend_check -- --help`

#![allow(unsafe_code, reason = "opening a library runs its code")]

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use clap::Parser;
use hccl_sys::schedule::{Buffers, Communicator, Config, Determinism, Device, HostKernels, Stream};
use hccl_sys::{HcclRootInfo, Library};
use shardwright_det_pipeline::arithmetic::{self, Bf16, F16};
use shardwright_det_pipeline::{DType, Job, Op, Order, Reduction, Shape};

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
}

/// One rank's findings for one type and size.
#[derive(Clone, Copy)]
struct Row {
    dtype: DType,
    elements: u32,
    on_device: bool,
    /// Elements that differ from the promised bits: ours, then HCCL's.
    differing: [usize; 2],
    times: [Duration; 2],
}

/// Values of mixed size, so that the order of additions shows. Every 16th is subnormal on all ranks.
fn leaf(dtype: DType, rank: u32, elements: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    for index in 0..elements {
        let mut x = (u64::from(rank) << 32 | u64::from(index))
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        x = (x ^ x >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let value = (x >> 32) as i32 as f32 / (1u64 << (28 + (x >> 8) % 8)) as f32;
        let bits = match dtype {
            _ if index % 16 == 15 => (x >> 58) as u32,
            DType::F16 => F16::from_f32(value).0.into(),
            DType::Bf16 => Bf16::from_f32(value).0.into(),
            _ => value.to_bits(),
        };
        bytes.extend(&bits.to_le_bytes()[..dtype.size() as usize]);
    }
    bytes
}

/// The canonical sum of `count` operands from `first` on.
fn tree(sum: Reduction, first: u32, count: u32, operand: &dyn Fn(u32) -> Vec<u8>) -> Vec<u8> {
    if count == 1 {
        return operand(first);
    }
    let half = count.next_power_of_two() / 2;
    let mut left = tree(sum, first, half, operand);
    arithmetic::combine(
        sum,
        &mut left,
        &tree(sum, first + half, count - half, operand),
    );
    left
}

/// The mean time of a call, after one to warm up.
fn time(
    repeats: u32,
    world: &mut Communicator,
    stream: &Stream,
    mut call: impl FnMut(&mut Communicator) -> Result<(), hccl_sys::schedule::Error>,
) -> Result<Duration, Failure> {
    call(world)?;
    world.barrier(stream)?;
    stream.synchronize()?;
    let start = Instant::now();
    (0..repeats).try_for_each(|_| call(world))?;
    stream.synchronize()?;
    Ok(start.elapsed() / repeats)
}

fn measure(
    args: &Args,
    shape: Shape<'_>,
    device: &Device,
    world: &mut Communicator,
    dtype: DType,
    elements: u32,
) -> Result<Row, Failure> {
    let (sum, stream) = (Reduction::sum(dtype), device.stream()?);
    let (order, group) = if args.hccl_order {
        (Order::Hccl, shape.ranks() / shape.servers())
    } else {
        (Order::Canonical, 1)
    };
    let schedule = Job::all_reduce(shape, sum, elements.into())
        .with_order(order)
        .with_alignment(64)
        .lower()?;
    let input = device.upload(&leaf(dtype, world.rank(), elements))?;
    let (mut ours, mut theirs) = (
        device.allocate(input.size())?,
        device.allocate(input.size())?,
    );
    let mut scratch = device.allocate(schedule.scratch_bytes())?;
    let times = [
        time(args.repeats, world, &stream, |world| {
            let buffers = Buffers {
                inputs: &[&input],
                output: &mut ours,
                scratch: &mut scratch,
            };
            world.execute_with(&schedule, buffers, &stream, &mut HostKernels::Fallback)
        })?,
        time(args.repeats, world, &stream, |world| {
            world.all_reduce(&input, &mut theirs, dtype, Op::Sum, &stream)
        })?,
    ];
    let server = |server| {
        tree(sum, server * group, group, &|rank| {
            leaf(dtype, rank, elements)
        })
    };
    let (promised, width) = (
        tree(sum, 0, shape.ranks() / group, &server),
        dtype.size() as usize,
    );
    let differing = [ours.to_vec()?, theirs.to_vec()?].map(|found| {
        found
            .chunks(width)
            .zip(promised.chunks(width))
            .filter(|(a, b)| a != b)
            .count()
    });
    Ok(Row {
        dtype,
        elements,
        on_device: device.can_reduce(dtype),
        differing,
        times,
    })
}

fn one_rank(
    args: &Args,
    library: &Library,
    shape: Shape<'_>,
    local: u32,
    root: &OnceLock<Result<HcclRootInfo, String>>,
) -> Result<Vec<Row>, Failure> {
    let (device, rank) = (
        Device::open(library, local)?,
        shape.ranks_of(args.server).start + local,
    );
    device.set_timeout(Duration::from_secs(120));
    let config = if args.hccl_order {
        Config::default().with_determinism(Determinism::Strict)
    } else {
        Config::default()
    };
    let mut world = match &args.rank_table {
        Some(table) => Communicator::from_rank_table(&device, table, rank, &config)?,
        None => {
            let root = root
                .get_or_init(|| device.root_info().map_err(|error| error.to_string()))
                .clone()?;
            Communicator::from_root_info(&device, &root, rank, shape.ranks(), &config)?
        }
    };
    let cases = [DType::F32, DType::Bf16, DType::F16]
        .into_iter()
        .flat_map(|dtype| args.elements.iter().map(move |&elements| (dtype, elements)));
    cases
        .map(|(dtype, elements)| measure(args, shape, &device, &mut world, dtype, elements))
        .collect()
}

/// Prints the table, and says whether all our bits were right.
pub fn check(args: &Args, out: &mut impl Write) -> Result<bool, Failure> {
    // SAFETY: the user has CANN installed, or names its folder.
    let library = unsafe {
        args.library
            .as_ref()
            .map_or_else(|| Library::open(), |folder| Library::open_in(folder))
    }?;
    let (present, root) = (Device::count(&library)?, OnceLock::new());
    let devices = args.per_server.unwrap_or(present);
    if devices > present || args.server >= args.servers {
        return Err(format!(
            "this machine has {present} devices, and --server must be below --servers"
        )
        .into());
    }
    let (shape, library, root) = (Shape::new(args.servers, devices)?, &library, &root);
    let ranks: Vec<Vec<Row>> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..devices)
            .map(|local| scope.spawn(move || one_rank(args, library, shape, local, root)))
            .collect();
        let results = threads.into_iter().enumerate();
        results
            .map(|(local, thread)| {
                thread
                    .join()
                    .unwrap()
                    .map_err(|error| format!("device {local}: {error}"))
            })
            .collect::<Result<_, _>>()
    })?;
    writeln!(
        out,
        "{} × {devices} devices; each figure is the worst of this server's ranks",
        args.servers
    )?;
    writeln!(
        out,
        "type    elements  adds on  ours wrong  HCCL differs     ours µs     HCCL µs  ours/HCCL"
    )?;
    for (
        at,
        Row {
            dtype,
            elements,
            on_device,
            ..
        },
    ) in ranks[0].iter().enumerate()
    {
        let column = || ranks.iter().map(|rows| rows[at]);
        let [wrong, differs] =
            [0, 1].map(|whose| column().map(|row| row.differing[whose]).max().unwrap_or(0));
        let [ours, theirs] = [0, 1].map(|whose| {
            column()
                .map(|row| row.times[whose])
                .max()
                .unwrap_or_default()
                .as_secs_f64()
                * 1e6
        });
        let place = if *on_device { "device" } else { "host" };
        writeln!(
            out,
            "{dtype:<4}  {elements:>10}  {place:<7}  {wrong:>10}  {differs:>12}  {ours:>10.1}  {theirs:>10.1}  {:>9.2}",
            ours / theirs
        )?;
    }
    let is_right = ranks.iter().flatten().all(|row| row.differing[0] == 0);
    writeln!(
        out,
        "{}",
        if is_right {
            "All our bits are as promised."
        } else {
            "Some of our bits are WRONG."
        }
    )?;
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
