//! Runs an all-reduce over a transport of your own: here, blocking channels between threads.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use shardwright_det_pipeline::{DType, Job, Reduction, Shape, Transport, execute};

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// One rank's channels to and from every rank.
#[derive(Default)]
struct Channels {
    to: Vec<SyncSender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
}

impl Transport for Channels {
    type Error = Failure;

    fn send(&mut self, peer: u32, bytes: &[u8]) -> Result<(), Failure> {
        Ok(self.to[peer as usize].send(bytes.to_vec())?)
    }

    fn receive(&mut self, peer: u32, bytes: &mut [u8]) -> Result<(), Failure> {
        bytes.copy_from_slice(&self.from[peer as usize].recv()?);
        Ok(())
    }
}

/// Sums one value from each rank, and returns what every rank ends up with.
fn all_reduce(shape: Shape<'static>, values: &[f32]) -> Result<Vec<f32>, Failure> {
    let schedule = Job::all_reduce(shape, Reduction::sum(DType::F32), 1)
        .with_in_place(true)
        .lower()?;
    let mut ranks: Vec<Channels> = values.iter().map(|_| Channels::default()).collect();
    for sender in 0..values.len() {
        for receiver in 0..values.len() {
            let (to, from) = sync_channel(0);
            ranks[sender].to.push(to);
            ranks[receiver].from.push(from);
        }
    }
    let threads = (0..)
        .zip(ranks)
        .zip(values)
        .map(|((rank, mut channels), value)| {
            let mut buffer = value.to_ne_bytes();
            thread::spawn(move || -> Result<f32, Failure> {
                let mut scratch = vec![0; usize::try_from(schedule.scratch_bytes())?];
                execute(
                    &schedule,
                    rank,
                    &mut channels,
                    &[],
                    &mut buffer,
                    &mut scratch,
                )?;
                Ok(f32::from_ne_bytes(buffer))
            })
        });
    let threads: Vec<_> = threads.collect();
    threads
        .into_iter()
        .map(|thread| thread.join().expect("a rank panicked"))
        .collect()
}

fn main() -> Result<(), Failure> {
    let values = [16_777_216.0, 1.0, 1.0, -16_777_216.0, 1.0, 1.0];
    for (servers, devices) in [(1, 6), (2, 3), (3, 2)] {
        let sums = all_reduce(Shape::new(servers, devices)?, &values)?;
        println!("{servers} x {devices}: {sums:?}");
        assert_eq!(sums, [3.0; 6]);
    }
    Ok(())
}

#[test]
fn every_shape_gives_the_same_sum() {
    main().unwrap();
}
