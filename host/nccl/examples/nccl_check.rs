//! Tries `shardwright-nccl` on this machine's GPUs: its bits, its groups, its timeout, and its speed beside NCCL's.
//!
//! It exits with 0 if every row passes, 1 if one fails, and 2 if it cannot run.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use serde_json::{Value, json};
use shardwright_comm_groups::{Backend, Mesh, Plan};
use shardwright_det_pipeline::conformance::{Kit, Memory, oracle};
use shardwright_det_pipeline::{Collective, Lowered, Order};
use shardwright_nccl::cudarc::driver::{CudaSlice, CudaStream};
use shardwright_nccl::{Communicator, DType, Error, Reduction, UniqueId};

type Failure = Box<dyn std::error::Error + Send + Sync>;

const SUM: Reduction = Reduction::sum(DType::F32);

/// Tries shardwright-nccl on this machine's GPUs.
#[derive(Parser)]
pub struct Request {
    /// How many devices of each server to use [default: all]
    #[arg(long)]
    devices: Option<u32>,
    /// How many servers it is started on
    #[arg(long, default_value_t = 1, requires = "id_file")]
    servers: u32,
    /// Which of them this is
    #[arg(long, default_value_t = 0)]
    server: u32,
    /// A new file in a folder that all servers see, by which they find each other
    #[arg(long)]
    id_file: Option<PathBuf>,
    /// The sizes to time, in KiB
    #[arg(long, value_delimiter = ',', default_value = "8,1024,65536")]
    kib: Vec<u32>,
    /// The seconds to wait for another rank
    #[arg(long, default_value_t = 120)]
    timeout: u64,
    /// Where the report goes
    #[arg(long, default_value = "nccl-check.json")]
    output: PathBuf,
}

fn main() -> ExitCode {
    match check(&Request::parse()) {
        Ok(has_passed) => u8::from(!has_passed).into(),
        Err(error) => {
            eprintln!("error: {error}");
            2.into()
        }
    }
}

/// Whether every row has passed on every rank of this server.
pub fn check(request: &Request) -> Result<bool, Failure> {
    let present = u32::try_from(shardwright_nccl::device_count()?)?;
    let devices = request.devices.unwrap_or(present);
    if devices == 0 || devices > present || request.server >= request.servers {
        let servers = request.servers;
        return Err(format!("choose 1 to {present} devices, and a server below {servers}").into());
    }
    let ranks = devices
        .checked_mul(request.servers)
        .ok_or("too many servers")?;
    let timeout = Duration::from_secs(request.timeout);
    let id = share_id(request, timeout)?;
    let one_rank = |device: u32| -> Result<Vec<Row>, Failure> {
        let context = shardwright_nccl::device(device as usize)?;
        let rank = request.server * devices + device;
        let world = Communicator::join(&context, id, rank, ranks, timeout)?;
        Ok(rows(request, world, &context.new_stream()?))
    };
    let of_ranks = std::thread::scope(|scope| {
        let threads =
            Vec::from_iter((0..devices).map(|device| scope.spawn(move || one_rank(device))));
        let ended = threads.into_iter().map(|thread| thread.join());
        ended
            .map(|rows| rows.map_err(|_| "a rank panicked")?)
            .collect::<Result<Vec<_>, _>>()
    })?;
    let mut report = Vec::new();
    for (index, first) in of_ranks[0].iter().enumerate() {
        let failed = of_ranks
            .iter()
            .map(|rows| &rows[index])
            .find(|row| row.outcome.is_err());
        let Row { name, outcome } = failed.unwrap_or(first);
        let (verdict, detail) = match outcome {
            Ok(detail) => ("passed", detail.clone()),
            Err(error) => ("failed", error.to_string()),
        };
        println!("{name:<18} {verdict}  {detail}");
        report.push(json!({"row": name, "verdict": verdict, "detail": detail}));
    }
    let has_passed = report.iter().all(|row: &Value| row["verdict"] == "passed");
    let report = json!({
        "device": shardwright_nccl::device(0)?.name()?,
        "nccl": shardwright_nccl::nccl_version()?,
        "servers": request.servers,
        "devices": devices,
        "rows": report,
    });
    std::fs::write(&request.output, format!("{report:#}\n"))?;
    Ok(has_passed)
}

/// The first server writes the id, and the others wait until they can read all of it.
fn share_id(request: &Request, timeout: Duration) -> Result<UniqueId, Failure> {
    let Some(path) = &request.id_file else {
        return Ok(UniqueId::new()?);
    };
    if request.server == 0 {
        let id = UniqueId::new()?;
        let file = std::fs::File::create_new(path);
        let mut file = file.map_err(|error| format!("{}: {error}", path.display()))?;
        std::io::Write::write_all(&mut file, &id.0)?;
        return Ok(id);
    }
    let start = Instant::now();
    while start.elapsed() < timeout {
        if let Ok(bytes) = std::fs::read(path).unwrap_or_default().try_into() {
            return Ok(UniqueId(bytes));
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    Err(format!("server 0 has not written {}", path.display()).into())
}

struct Row {
    name: String,
    outcome: Result<String, Failure>,
}

fn rows(request: &Request, mut world: Communicator, stream: &Arc<CudaStream>) -> Vec<Row> {
    let row = |name: &str, outcome| Row {
        name: name.into(),
        outcome,
    };
    let mut rows = vec![row("bits", bits(&world, stream))];
    for &kib in &request.kib {
        rows.push(row(
            &format!("speed at {kib} KiB"),
            speed(&world, kib, stream),
        ));
    }
    rows.push(row("timeout", timeout(&mut world, stream)));
    rows.push(row("groups", groups(world, stream)));
    rows
}

/// The conformance kit, with the ranks taken as servers of every size.
pub fn bits(world: &Communicator, stream: &Arc<CudaStream>) -> Result<String, Failure> {
    let run = |schedule: &Lowered<'_>, memory: &mut Memory| -> Result<(), Error> {
        let job = schedule.job();
        // Only these make a lone device add, and they choose their own routes.
        let sums_leaves = job.dealt_leaves().filter(|_| {
            job.collective() == Collective::AllReduce && job.order() == Order::Canonical
        });
        let given = sums_leaves.map_or(&memory.inputs, |_| &memory.leaves);
        let inputs = given.iter().map(|input| stream.clone_htod(input));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let views = Vec::from_iter(inputs.iter().map(CudaSlice::as_view));
        let mut output = stream.clone_htod(&memory.output)?;
        let target = &mut output.as_view_mut();
        match sums_leaves {
            Some(leaves) => {
                world.all_reduce_leaves(leaves, &views, target, job.reduction(), stream)
            }
            None => world.run(schedule, &views, target, stream),
        }?;
        world.wait(stream, None)?;
        memory.output = stream.clone_dtoh(&output)?;
        Ok(())
    };
    let jobs = Kit::new(world.ranks())?.check(world.rank(), run)?;
    Ok(format!("{jobs} jobs have the canonical bits"))
}

/// A sum of f32 by both libraries. Ours must be right; NCCL's may well differ.
fn speed(world: &Communicator, kib: u32, stream: &Arc<CudaStream>) -> Result<String, Failure> {
    const CALLS: u32 = 20;
    /// The leaves repeat after so many elements, which keeps the oracle quick.
    const PERIOD: usize = 1021;
    let len = kib as usize * 256;
    let leaf = |rank: u32| {
        let bits = |index| oracle::sample_bits(DType::F32, rank.into(), index) as u32;
        Vec::from_iter((0..PERIOD as u64).flat_map(|index| bits(index).to_ne_bytes()))
    };
    let repeated = |bytes: &[u8]| {
        let values = bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes);
        Vec::from_iter(values.cycle().take(len))
    };
    let leaves = Vec::from_iter((0..world.ranks()).map(leaf));
    let expected = repeated(&oracle::reduce(SUM, &leaves, 1)?);
    let own = repeated(&leaves[world.rank() as usize]);
    let input = stream.clone_htod(&own)?;
    // The first call makes connections, so it gives the bits and is not timed.
    let measure = |call: &dyn Fn(&mut CudaSlice<f32>) -> Result<(), Error>| {
        let mut output = stream.clone_htod(&own)?;
        call(&mut output)?;
        world.confirm(stream)?;
        let pairs = stream.clone_dtoh(&output)?.into_iter().zip(&expected);
        let differing = pairs.filter(|(a, b)| a.to_bits() != b.to_bits()).count();
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call(&mut output))?;
        world.wait(stream, None)?;
        Ok::<_, Error>((differing, start.elapsed() / CALLS))
    };
    let (wrong, ours) = measure(&|output| {
        world.all_reduce(&input.as_view(), &mut output.as_view_mut(), SUM, stream)
    })?;
    let (differing, theirs) =
        measure(&|output| world.sum_in_vendor_order(&mut output.as_view_mut(), stream))?;
    if wrong > 0 {
        return Err(format!("{wrong} of {len} elements are wrong").into());
    }
    Ok(format!(
        "ours {ours:.1?}, NCCL {theirs:.1?}, whose bits differ in {differing} of {len}"
    ))
}

fn sum_of(
    group: &Communicator,
    value: f32,
    stream: &Arc<CudaStream>,
    timeout: Option<Duration>,
) -> Result<f32, Error> {
    let input = stream.clone_htod(&[value])?;
    let mut output = stream.alloc_zeros::<f32>(1)?;
    group.all_reduce(&input.as_view(), &mut output.as_view_mut(), SUM, stream)?;
    group.wait(stream, timeout)?;
    Ok(stream.clone_dtoh(&output)?[0])
}

/// Rank 0 makes a call that the others leave out.
fn timeout(world: &mut Communicator, stream: &Arc<CudaStream>) -> Result<String, Failure> {
    if world.ranks() == 1 {
        return Ok("not tried: it needs two devices".into());
    }
    let settings = Plan::new(1)?
        .families()
        .map(|(_, _, settings)| settings)
        .next();
    let copy = world
        .duplicate(settings.ok_or("no settings")?, 0)?
        .ok_or("no copy")?;
    sum_of(&copy, 1.0, stream, None)?;
    let patience = Some(Duration::from_millis(500));
    let outcome = (world.rank() == 0).then(|| sum_of(&copy, 1.0, stream, patience));
    // This also needs the stream of rank 0 to have come free.
    world.confirm(stream)?;
    copy.abort();
    match outcome {
        None | Some(Err(Error::Timeout { .. })) => {
            Ok("a lone call ends, and frees its stream".into())
        }
        Some(other) => Err(format!("a lone call gave {other:?}").into()),
    }
}

fn groups(world: Communicator, stream: &Arc<CudaStream>) -> Result<String, Failure> {
    let (rank, ranks) = (world.rank(), world.ranks());
    let tp = if ranks.is_multiple_of(2) { 2 } else { 1 };
    let plan = Plan::for_mesh(&Mesh::new(&[("dp", ranks / tp), ("tp", tp)])?)?;
    let [dp_group, tp_group] = plan.realize(world)?.into_groups(["dp", "tp"])?;
    let with_me =
        |is_member: &dyn Fn(&u32) -> bool| (0..ranks).filter(is_member).sum::<u32>() as f32;
    let expected = [
        with_me(&|other| other % tp == rank % tp),
        with_me(&|other| other / tp == rank / tp),
    ];
    let found = [
        sum_of(&dp_group, rank as f32, stream, None)?,
        sum_of(&tp_group, rank as f32, stream, None)?,
    ];
    if found != expected {
        return Err(
            format!("the sums of the groups' ranks are {found:?}, and not {expected:?}").into(),
        );
    }
    Ok(format!(
        "dp {} and tp {tp} sum over their own members",
        ranks / tp
    ))
}
