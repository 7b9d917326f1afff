//! The commands, with Python's keywords read straight into their requests.

use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use shardwright::call::{Call, Value};
use shardwright::{PlanWithPage, printable};
use shardwright_commands::{
    self as commands, Caller, Collector, Error, EstimateReport, Setup, from_keywords,
};
use shardwright_config_io::Error as ConfigError;
use shardwright_config_io::input::parse_json;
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
    let typed = (error.downcast::<Error>())
        .or_else(|other| other.downcast::<ConfigError>().map(Error::from))
        .or_else(|other| other.downcast::<CheckpointError>().map(Error::from));
    let kind = match typed {
        Ok(Error::UnknownOption { .. }) => return PyTypeError::new_err(message),
        Ok(error) => error.io_kind(),
        Err(other) => other.downcast_ref().map(std::io::Error::kind),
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

/// A report as JSON, and the layout that it stands for, if any, as the text of its file.
type Answer = (Vec<u8>, Option<String>);

fn answer(name: &str, keywords: &str, caller: &dyn Caller) -> anyhow::Result<Answer> {
    let keywords = parse_json(keywords, "the keywords")?;
    let saved = |setup: &Setup, layout| setup.saved(layout).map(|saved| saved.to_json());
    Ok(match name {
        "plan" => {
            let report = from_keywords::<PlanWithPage>(&keywords)?.run(caller)?;
            let best = report
                .found
                .layouts
                .first()
                .map(|best| saved(&report.setup, &best.layout));
            (serde_json::to_vec(&report)?, best.transpose()?)
        }
        "estimate" => {
            let report = commands::estimate(&from_keywords(&keywords)?, caller)?;
            report.check()?;
            let layout = match &report {
                EstimateReport::Layout(setup, estimate) => Some(saved(setup, &estimate.layout)?),
                EstimateReport::Runs(_) => None,
            };
            (serde_json::to_vec(&report)?, layout)
        }
        "groups" => (
            serde_json::to_vec(&commands::groups(&from_keywords(&keywords)?, caller)?)?,
            None,
        ),
        _ => anyhow::bail!("there is no command {name:?}"),
    })
}

/// Runs a command on its keywords, which are JSON. Returns its answer and its remarks.
#[pyfunction]
pub fn run_request(
    py: Python<'_>,
    name: String,
    keywords: String,
) -> PyResult<(Answer, Vec<String>)> {
    let caller = Collector::default();
    let stop = caller.stop_flag();
    let result = interruptible(py, None, move || {
        let answer = answer(&name, &keywords, &caller)?;
        let remarks = caller.into_remarks().into_iter();
        Ok((
            answer,
            remarks.map(|remark| printable(&remark.text)).collect(),
        ))
    });
    // A search that Ctrl-C left running must not write its files later.
    stop.inspect(|stop| stop.store(true, Ordering::Relaxed));
    result
}

/// Returns a checkpoint command's JSON and its remarks.
#[pyfunction]
pub fn run_command(
    py: Python<'_>,
    name: &str,
    operands: Vec<OsString>,
    options: Options,
) -> PyResult<(Vec<u8>, Vec<String>)> {
    let call = call(name, operands, options)?;
    let stop = Arc::new(AtomicBool::new(false));
    interruptible(py, Some(stop.clone()), move || call.run(stop))
}

/// The whole command line. `again` is the command that starts this program once more.
#[pyfunction]
pub fn main(py: Python<'_>, arguments: Vec<OsString>, again: Vec<OsString>) -> u8 {
    py.detach(|| shardwright::main(arguments, Some(again)))
}
