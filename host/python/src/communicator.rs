//! `det-runtime` between the processes of one machine.

use std::io;
use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardwright_det_runtime::{
    self as runtime, Interrupter, Op, Operation, Options, Partition, Reduce,
};

use crate::arguments::{Request, ends, value_error};
use crate::memory::Memory;
use crate::waiting::{is_interrupted, runtime_error, wait};

/// A `torch.distributed.Store`.
struct Store(Py<PyAny>);

impl runtime::Store for Store {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        Python::attach(|py| {
            let value = PyBytes::new(py, value);
            self.0.call_method1(py, "set", (key, value))?;
            Ok(())
        })
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        Python::attach(|py| {
            let store = self.0.bind(py);
            if !store.call_method1("check", ([key],))?.is_truthy()? {
                return Ok(None);
            }
            Ok(Some(store.call_method1("get", (key,))?.extract()?))
        })
    }
}

#[pyclass(frozen)]
pub struct Communicator {
    /// `None` once it is closed.
    inner: Mutex<Option<runtime::Communicator>>,
    interrupter: Interrupter,
}

impl Communicator {
    /// Waiting for the lock could hang: its holder may be the code that a signal handler
    /// interrupted, or a thread that a forked child does not have.
    fn with<T>(&self, call: impl FnOnce(&mut runtime::Communicator) -> T) -> PyResult<T> {
        let mut inner = self
            .inner
            .try_lock()
            .map_err(|_| runtime_error("the process group is in the middle of another call"))?;
        let inner = inner.as_mut();
        inner
            .map(call)
            .ok_or_else(|| runtime_error("the process group is closed"))
    }
}

#[pymethods]
impl Communicator {
    /// `limit` bounds this start-up, where that should be shorter than the `timeout` of any wait.
    #[new]
    #[pyo3(signature = (store, rank, ranks, timeout, scratch_bytes = None, limit = None))]
    fn new(
        py: Python<'_>,
        store: Py<PyAny>,
        rank: u32,
        ranks: u32,
        timeout: Duration,
        scratch_bytes: Option<u64>,
        limit: Option<Duration>,
    ) -> PyResult<Self> {
        let mut options = Options::default()
            .with_timeout(timeout)
            .with_interrupt(is_interrupted);
        if let Some(bytes) = scratch_bytes {
            options = options.with_scratch_bytes(bytes);
        }
        let store = Store(store);
        let inner = wait(py, limit, || {
            Ok(runtime::Communicator::from_store(
                &store, rank, ranks, &options,
            ))
        })?;
        Ok(Self {
            interrupter: inner.interrupter(),
            inner: Mutex::new(Some(inner)),
        })
    }

    /// Runs a collective, in place if there is no `input`.
    #[pyo3(signature = (call, output, input = None, limit = None))]
    fn run(
        &self,
        py: Python<'_>,
        call: &Call,
        mut output: Memory,
        input: Option<Memory>,
        limit: Option<Duration>,
    ) -> PyResult<()> {
        output.check()?;
        if let Some(input) = &input {
            input.check()?;
            if input.overlaps(&output) {
                return Err(value_error("the input overlaps the output"));
            }
        }
        let operation = call.operation()?;
        wait(py, limit, || {
            self.with(|inner| match operation {
                Some(operation) => {
                    inner.run_bytes(operation, call.job.dtype, input.as_deref(), &mut output)
                }
                None => inner.barrier(),
            })
        })
    }

    /// Runs a collective in place if `tensor` is contiguous and on the CPU, and returns whether it is.
    fn run_if_plain(
        &self,
        call: &Call,
        tensor: &Bound<'_, PyAny>,
        limit: Option<Duration>,
    ) -> PyResult<bool> {
        let Some(memory) = Memory::of_plain_tensor(tensor) else {
            return Ok(false);
        };
        self.run(tensor.py(), call, memory, None, limit)?;
        Ok(true)
    }

    /// Joins the next collective with bad arguments, so that it fails on the other ranks too.
    fn refuse(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, None, || {
            self.with(runtime::Communicator::refuse).map(Ok)
        })
    }

    /// Whether all ranks give the same `value`.
    #[pyo3(signature = (value, limit = None))]
    fn all_equal(&self, py: Python<'_>, value: u64, limit: Option<Duration>) -> PyResult<bool> {
        let mut extremes = [value, !value];
        wait(py, limit, || {
            self.with(|inner| inner.all_reduce(&mut extremes, Op::Max))
        })?;
        Ok(extremes[0] == !extremes[1])
    }

    fn send(&self, memory: Memory, peer: u32, tag: u32) -> PyResult<Transfer> {
        memory.check()?;
        self.with(|inner| Transfer::new(inner.start_send(memory, peer, tag)))
    }

    /// Receives from `peer`, or from any rank.
    fn receive(&self, memory: Memory, peer: Option<u32>, tag: u32) -> PyResult<Transfer> {
        memory.check()?;
        self.with(|inner| {
            Transfer::new(match peer {
                Some(peer) => inner.start_receive(memory, peer, tag),
                None => inner.start_receive_any(memory, tag),
            })
        })
    }

    /// Fails every call, also one under way. To the other ranks, this one is gone.
    fn abort(&self) {
        self.interrupter.interrupt();
    }

    /// Frees the shared memory, unless a call is still under way.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.inner.try_lock().map(|mut inner| inner.take())));
    }
}

/// A job, parsed once for all the calls that repeat it.
#[pyclass(frozen)]
pub struct Call {
    job: Request,
    count_ends: Vec<u64>,
    send_counts: Vec<usize>,
    receive_counts: Vec<usize>,
}

#[pymethods]
impl Call {
    #[new]
    fn new(job: Request) -> Self {
        let counts = job.counts.as_deref().unwrap_or_default();
        let sizes = |counts: &[u64]| counts.iter().map(|&count| count as usize).collect();
        Self {
            count_ends: ends(counts),
            send_counts: sizes(counts),
            receive_counts: sizes(job.received_counts.as_deref().unwrap_or_default()),
            job,
        }
    }
}

impl Call {
    /// `None` for a barrier.
    fn operation(&self) -> PyResult<Option<Operation<'_>>> {
        let root = self.job.root;
        let mut how = Reduce::new(self.job.op);
        if self.job.wide {
            how = how.accumulate_in_f32();
        }
        let counts = || Partition::from_ends(&self.count_ends).map_err(value_error);
        Ok(Some(match self.job.collective.as_str() {
            "barrier" => return Ok(None),
            "all_reduce" => Operation::AllReduce { how },
            "reduce" => Operation::Reduce { root, how },
            "broadcast" => Operation::Broadcast { root },
            "reduce_scatter" => Operation::ReduceScatter {
                counts: counts()?,
                how,
            },
            "all_gather" => Operation::AllGather { counts: counts()? },
            "gather" => Operation::Gather {
                counts: counts()?,
                root,
            },
            "scatter" => Operation::Scatter {
                counts: counts()?,
                root,
            },
            "all_to_all" => Operation::AllToAllV {
                send_counts: &self.send_counts,
                receive_counts: &self.receive_counts,
            },
            other => return Err(value_error(format!("there is no collective {other:?}"))),
        }))
    }
}

enum Progress {
    UnderWay(runtime::Transfer<Memory>),
    /// The peer, or what went wrong.
    Ended(Result<u32, String>),
}

/// A send or a receive.
#[pyclass(frozen)]
pub struct Transfer(Mutex<Progress>);

impl Transfer {
    fn new(transfer: runtime::Transfer<Memory>) -> Self {
        Self(Mutex::new(Progress::UnderWay(transfer)))
    }
}

#[pymethods]
impl Transfer {
    /// The rank at the other end, or `None` if the transfer has not ended within `limit`.
    fn wait(&self, py: Python<'_>, limit: Duration) -> PyResult<Option<u32>> {
        py.detach(|| {
            let mut progress = self.0.lock().map_err(runtime_error)?;
            if matches!(&*progress, Progress::UnderWay(transfer) if !transfer.wait_timeout(limit)) {
                return Ok(None);
            }
            let peer = match std::mem::replace(&mut *progress, Progress::Ended(Ok(0))) {
                Progress::UnderWay(transfer) => transfer
                    .wait_with_peer()
                    .map(|(_, peer)| peer)
                    .map_err(|failed| failed.error.to_string()),
                Progress::Ended(peer) => peer,
            };
            *progress = Progress::Ended(peer.clone());
            peer.map(Some).map_err(runtime_error)
        })
    }
}
