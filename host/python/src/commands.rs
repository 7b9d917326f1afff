//! The command line's own code, called from Python, so that flags and JSON are written once.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::exceptions::{PyFileExistsError, PyTypeError};
use pyo3::prelude::*;
use shardwright::call::{Call, UnknownOption, Value};
use shardwright_config_io::Error as ConfigError;
use shardwright_reshard_io::Error as CheckpointError;

use crate::arguments::value_error;
use crate::waiting::runtime_error;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);
/// That of a main thread, on which the commands otherwise run.
const STACK_BYTES: usize = 8 << 20;

#[derive(FromPyObject)]
pub enum OptionValue {
    Switch(bool),
    Words(Vec<OsString>),
}

pub type Options = Vec<(String, OptionValue)>;

pub fn call(name: &str, operands: Vec<OsString>, options: Options) -> PyResult<Call> {
    let options = options.into_iter().map(|(name, value)| match value {
        OptionValue::Switch(is_on) => (name, Value::Switch(is_on)),
        OptionValue::Words(words) => (name, Value::Words(words)),
    });
    Call::new(name, operands, options.collect()).map_err(exception)
}

/// The usual Python exception for the kind of an error.
pub fn exception(error: impl Into<anyhow::Error>) -> PyErr {
    let error = error.into();
    let message = format!("{error:#}");
    let of_config = |error: &ConfigError| match error {
        ConfigError::Read { cause, .. } | ConfigError::Write { cause, .. } => Some(cause.kind()),
        _ => None,
    };
    let kind = match error.downcast_ref() {
        Some(CheckpointError::Exists { .. }) => return PyFileExistsError::new_err(message),
        Some(CheckpointError::Io { error, .. }) => Some(error.kind()),
        Some(CheckpointError::Config(error)) => of_config(error),
        _ if error.is::<UnknownOption>() => return PyTypeError::new_err(message),
        _ => (error.downcast_ref().and_then(of_config))
            .or(error.downcast_ref().map(std::io::Error::kind)),
    };
    match kind {
        Some(kind) => std::io::Error::new(kind, message).into(),
        None => value_error(message),
    }
}

/// Runs `work` on a thread, so that this one can see Ctrl-C. With a `stop` flag, that is then set
/// and `work` is awaited, so that it can clear up; without one, `work` is left to end unheeded.
pub fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    stop: Option<Arc<AtomicBool>>,
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(move || _ = sender.send(work()))?;
    let receiver = Mutex::new(receiver);
    let next = || {
        receiver
            .lock()
            .expect("one thread locks it")
            .recv_timeout(SIGNAL_INTERVAL)
    };
    let mut interruption = None;
    loop {
        match py.detach(next) {
            Err(RecvTimeoutError::Timeout) => {}
            Ok(result) => return interruption.map_or_else(|| result.map_err(exception), Err),
            Err(RecvTimeoutError::Disconnected) => return Err(runtime_error("the call panicked")),
        }
        match (py.check_signals(), &stop) {
            (Ok(()), _) => {}
            (Err(raised), Some(stop)) if interruption.is_none() => {
                stop.store(true, Ordering::Relaxed);
                interruption = Some(raised);
            }
            (Err(raised), _) => return Err(raised),
        }
    }
}

/// Returns the command's JSON and its remarks.
#[pyfunction]
pub fn run_command(
    py: Python<'_>,
    name: &str,
    operands: Vec<OsString>,
    options: Options,
) -> PyResult<(Vec<u8>, Vec<String>)> {
    let call = call(name, operands, options)?;
    let stop = Arc::new(AtomicBool::new(false));
    let heeded = matches!(name, "reshard" | "diff").then(|| stop.clone());
    interruptible(py, heeded, move || call.run(stop))
}

/// The whole command line. `again` is the command that starts this program once more.
#[pyfunction]
pub fn main(py: Python<'_>, arguments: Vec<OsString>, again: Vec<OsString>) -> u8 {
    py.detach(|| shardwright::main(arguments, Some(again)))
}
