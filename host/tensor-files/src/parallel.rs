//! A few threads, each with buffers of its own, that stop at the first error.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use crate::error::Result;
use crate::state_dict::Buffers;

/// More threads than this only queue at the disk, and each one costs its buffers.
const MAX_THREADS: usize = 16;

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
    let (failed, errors) = (AtomicBool::new(false), Mutex::new(Vec::new()));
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
                    errors
                        .lock()
                        .expect("a push does not panic")
                        .push(((queue, job), error));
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
    let errors = errors.into_inner().expect("a push does not panic");
    errors
        .into_iter()
        .min_by_key(|(job, _)| *job)
        .map_or(Ok(()), |(_, error)| Err(error))
}

/// Maps items in parallel and keeps the `Some`s, in order.
pub fn filter_map<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T, &mut Buffers) -> Result<Option<R>> + Sync,
) -> Result<Vec<R>> {
    let results = Mutex::new(Vec::new());
    drain(&[items.len()], |_, index, buffers| {
        if let Some(result) = work(&items[index], buffers)? {
            results
                .lock()
                .expect("a push does not panic")
                .push((index, result));
        }
        Ok(())
    })?;
    let mut results = results.into_inner().expect("a push does not panic");
    results.sort_unstable_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}
