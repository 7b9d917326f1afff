//! A few threads, each with buffers of its own, that stop at the first error.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use crate::error::Result;

/// More threads than this only queue at the disk, and each one costs its buffers.
const MAX_THREADS: usize = 16;
const UNPOISONED: &str = "no thread panics while it inserts";

/// One thread's memory for data in flight.
#[derive(Default)]
pub struct Buffers {
    pub(crate) first: Buffer,
    pub(crate) second: Buffer,
    pub(crate) scratch: Buffer,
}

#[derive(Default)]
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    /// That many bytes, holding whatever they held before.
    pub fn sized(&mut self, len: usize) -> &mut [u8] {
        if self.0.len() < len {
            self.0.resize(len, 0);
        }
        &mut self.0[..len]
    }
}

/// How many threads work at once.
pub fn threads() -> usize {
    thread::available_parallelism().map_or(1, |count| count.get().min(MAX_THREADS))
}

/// Does every job of several queues, given as their lengths. A thread empties its own queue before
/// it helps with another, so that threads seldom wait on one file's lock.
pub(crate) fn drain(
    queues: &[usize],
    work: impl Fn(usize, usize, &mut Buffers) -> Result<()> + Sync,
) -> Result<()> {
    let cursors: Vec<_> = queues.iter().map(|_| AtomicUsize::new(0)).collect();
    let failed = AtomicBool::new(false);
    let errors = Mutex::new(BTreeMap::new());
    let worker = |own: usize| {
        let mut buffers = Buffers::default();
        for queue in (0..queues.len()).map(|step| (own + step) % queues.len()) {
            while !failed.load(Ordering::Relaxed) {
                let job = cursors[queue].fetch_add(1, Ordering::Relaxed);
                if job >= queues[queue] {
                    break;
                }
                if let Err(error) = work(queue, job, &mut buffers) {
                    failed.store(true, Ordering::Relaxed);
                    errors.lock().expect(UNPOISONED).insert((queue, job), error);
                }
            }
        }
    };
    thread::scope(|scope| {
        for own in 1..threads().min(queues.iter().sum()) {
            scope.spawn(move || worker(own));
        }
        worker(0);
    });
    let earliest = errors.into_inner().expect(UNPOISONED).pop_first();
    earliest.map_or(Ok(()), |(_, error)| Err(error))
}

/// Maps items in parallel and keeps the `Some`s, in order.
pub fn filter_map<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T, &mut Buffers) -> Result<Option<R>> + Sync,
) -> Result<Vec<R>> {
    let results = Mutex::new(BTreeMap::new());
    drain(&[items.len()], |_, index, buffers| {
        if let Some(result) = work(&items[index], buffers)? {
            results.lock().expect(UNPOISONED).insert(index, result);
        }
        Ok(())
    })?;
    let results = results.into_inner().expect(UNPOISONED);
    Ok(results.into_values().collect())
}
