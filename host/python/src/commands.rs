//! The commands, with Python's keywords read straight into their requests.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use serde::de::DeserializeOwned;
use shardwright::{PlanWithPage, ServingPlanWithPage, printable};
use shardwright_commands::{
    self as commands, Caller, Collector, Error, EstimateReport, ServingEstimateReport,
    from_keywords,
};
use shardwright_config_io::input::parse_json;

use crate::arguments::value_error;
use crate::waiting::runtime_error;

const SIGNAL_INTERVAL: Duration = Duration::from_millis(20);
/// That of a main thread, on which the commands otherwise run.
const STACK_BYTES: usize = 8 << 20;

/// Fills a request from keywords, which are JSON.
pub fn request<T: DeserializeOwned>(keywords: &str) -> Result<T, Error> {
    from_keywords(&parse_json(keywords, "the keywords")?)
}

/// The usual Python exception for the kind of an error.
pub fn exception(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    match (&error, error.io_kind()) {
        (Error::UnknownOption { .. }, _) => PyTypeError::new_err(error.to_string()),
        (_, Some(kind)) => std::io::Error::new(kind, error.to_string()).into(),
        (_, None) => value_error(error),
    }
}

/// Runs `work` on a thread, so that this one can see Ctrl-C. With a `stop` flag, that is then set
/// and `work` is awaited, so that it can clear up; without one, `work` is left to end unheeded.
pub fn interruptible<T: Send + 'static>(
    py: Python<'_>,
    stop: Option<Arc<AtomicBool>>,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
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

/// A report as JSON, and the layout that it stands for, if any, as the text of its file with the files that
/// it was made from.
type Answer = (Vec<u8>, Option<(String, Vec<PathBuf>)>);

fn answer(name: &str, keywords: &str, caller: &dyn Caller) -> Result<Answer, Error> {
    let mut saved = None;
    let report = match name {
        "plan" => {
            let report = request::<PlanWithPage>(keywords)?.run(caller)?;
            if let Some(best) = report.found.layouts.first() {
                saved = Some((
                    report.setup.saved(&best.layout)?.to_json(),
                    report.setup.inputs.clone(),
                ));
            }
            serde_json::to_vec(&report)
        }
        "estimate" => {
            let report = commands::estimate(&request(keywords)?, caller)?;
            report.check()?;
            if let EstimateReport::Layout(setup, estimate) = &report {
                saved = Some((
                    setup.saved(&estimate.layout)?.to_json(),
                    setup.inputs.clone(),
                ));
            }
            serde_json::to_vec(&report)
        }
        "serving plan" => {
            let report = request::<ServingPlanWithPage>(keywords)?.run(caller)?;
            if let Some((best, _)) = report.found.deployments.first() {
                saved = Some((
                    report.setup.saved(best)?.to_json(),
                    report.setup.inputs.clone(),
                ));
            }
            serde_json::to_vec(&report)
        }
        "serving estimate" => {
            let report = commands::serving_estimate(&request(keywords)?, caller)?;
            report.check()?;
            if let ServingEstimateReport::Deployment(setup, estimate, _) = &report {
                saved = Some((setup.saved(estimate)?.to_json(), setup.inputs.clone()));
            }
            serde_json::to_vec(&report)
        }
        "serving calibrate" => {
            serde_json::to_vec(&commands::serving_calibrate(&request(keywords)?, caller)?)
        }
        "groups" => serde_json::to_vec(&commands::groups(&request(keywords)?, caller)?),
        "reshard" => serde_json::to_vec(&commands::reshard(&request(keywords)?, caller)?),
        "diff" => serde_json::to_vec(&commands::diff(&request(keywords)?, caller)?),
        _ => return Err(Error::Invalid(format!("there is no command {name:?}"))),
    };
    let report = report.map_err(|error| Error::Invalid(error.to_string()))?;
    // The current folder may change before it is saved.
    let absolute = |inputs: Vec<PathBuf>| inputs.iter().flat_map(std::path::absolute).collect();
    Ok((
        report,
        saved.map(|(saved, inputs)| (saved, absolute(inputs))),
    ))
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
    // These two heed the flag at once, and `reshard` must be given the time to clear up.
    let awaited = stop.clone().filter(|_| name == "reshard" || name == "diff");
    let result = interruptible(py, awaited, move || {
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

/// Writes a file whole, unless it is one of the `inputs`.
#[pyfunction]
pub fn write_output(path: PathBuf, text: &str, inputs: Vec<PathBuf>) -> PyResult<()> {
    commands::write_output(&path, text, &inputs).map_err(exception)
}

/// The whole command line. `again` is the command that starts this program once more.
#[pyfunction]
pub fn main(py: Python<'_>, arguments: Vec<OsString>, again: Vec<OsString>) -> u8 {
    py.detach(|| shardwright::main(arguments, Some(again)))
}
