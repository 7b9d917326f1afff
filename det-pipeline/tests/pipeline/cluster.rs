//! Runs lowered schedules on threads whose sends block until they are received.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use shardwright_det_pipeline::{Accumulator, Job, LeafRun, Partition, Transport, execute};

use crate::oracle::to_bytes;

#[derive(Default)]
pub struct Rendezvous {
    to: Vec<SyncSender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

impl Transport for Rendezvous {
    type Error = &'static str;

    fn send(&mut self, peer: u32, bytes: &[u8]) -> Result<(), Self::Error> {
        self.to
            .get(peer as usize)
            .and_then(|to| to.send(bytes.to_vec()).ok())
            .ok_or("gone")
    }

    fn receive(&mut self, peer: u32, bytes: &mut [u8]) -> Result<(), Self::Error> {
        let message = self
            .from
            .get(peer as usize)
            .and_then(|from| from.recv().ok());
        bytes.copy_from_slice(&message.ok_or("gone")?);
        Ok(())
    }
}

/// Runs `body` on a thread for each of so many ranks.
pub fn on_ranks<T: Send>(ranks: usize, body: impl Fn(u32, Rendezvous) -> T + Sync) -> Vec<T> {
    let mut transports: Vec<Rendezvous> = (0..ranks).map(|_| Rendezvous::default()).collect();
    for sender in 0..ranks {
        for receiver in 0..ranks {
            let (to, from) = sync_channel(0);
            transports[sender].to.push(to);
            transports[receiver].from.push(from);
        }
    }
    thread::scope(|scope| {
        let body = &body;
        let start = |(rank, transport)| scope.spawn(move || body(rank, transport));
        let threads: Vec<_> = (0..).zip(transports).map(start).collect();
        let results = threads.into_iter().map(|thread| thread.join().unwrap());
        results.collect()
    })
}

/// Every rank's output, given what each brings: its inputs, or in place its whole buffer.
pub fn run(job: Job<'_>, brought: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let schedule = &job.lower().unwrap();
    on_ranks(brought.len(), |rank, mut transport| {
        let brought = &brought[rank as usize];
        let sizes = schedule.rank(rank).unwrap().buffer_sizes();
        let (inputs, mut output) = match sizes.inputs == 0 && !brought.is_empty() {
            true => (&[][..], brought.clone()),
            false => (&brought[..], vec![0xa5; sizes.output_bytes as usize]),
        };
        let scratch = &mut vec![0x5a; sizes.scratch_bytes as usize];
        execute(schedule, rank, &mut transport, inputs, &mut output, scratch).unwrap();
        output
    })
}

/// Runs a job of one leaf a rank.
pub fn run_leaves(job: Job<'_>, leaves: &[Vec<u64>]) -> Vec<Vec<u8>> {
    let dtype = job.reduction().dtype();
    run(
        job,
        &leaves
            .iter()
            .map(|leaf| to_bytes(dtype, leaf))
            .collect::<Vec<_>>(),
    )
}

/// Deals `leaves` to the ranks' accumulators, and runs the job on their partial sums.
pub fn run_dealt(job: Job<'_>, deal: Partition<'_>, leaves: &[Vec<u64>]) -> Vec<Vec<u8>> {
    let (reduction, elements) = (job.reduction(), job.elements());
    let partial_sums = |rank| {
        let run = LeafRun::new(deal.range(rank), deal.total()).unwrap();
        let mut storage =
            vec![0xee; Accumulator::storage_bytes(run, reduction, elements).unwrap() as usize];
        let mut accumulator = Accumulator::new(run, reduction, elements, &mut storage).unwrap();
        for leaf in run.leaves() {
            accumulator
                .push(&to_bytes(reduction.dtype(), &leaves[leaf as usize]))
                .unwrap();
        }
        accumulator.partial_sums().unwrap().to_vec()
    };
    run(
        job.with_leaves(deal),
        &(0..deal.parts()).map(partial_sums).collect::<Vec<_>>(),
    )
}
