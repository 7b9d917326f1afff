//! Calls that wait for other ranks: without the interpreter's lock, and until Ctrl-C or a deadline.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use shardwright_det_runtime::Error;

pyo3::create_exception!(
    shardwright._native,
    MismatchError,
    PyRuntimeError,
    "The ranks' calls differ. They all get this error, and can go on."
);

struct Wait {
    limit: Option<(Instant, Duration)>,
    /// Why the wait was cut short.
    exception: Option<PyErr>,
}

thread_local! {
    static WAIT: RefCell<Option<Wait>> = const { RefCell::new(None) };
}

/// Runs `call`. What a signal handler raises meanwhile ends it, and is raised from here.
pub fn wait<T: Send>(
    py: Python<'_>,
    limit: Option<Duration>,
    call: impl FnOnce() -> PyResult<Result<T, Error>> + Send,
) -> PyResult<T> {
    let own = Wait {
        limit: limit.map(|limit| (Instant::now(), limit)),
        exception: None,
    };
    // A signal handler may make a call of its own, on another group.
    let outer = WAIT.replace(Some(own));
    let outcome = py.detach(call);
    match WAIT.replace(outer).and_then(|own| own.exception) {
        Some(exception) => Err(exception),
        None => outcome?.map_err(|error| match error {
            Error::Timeout { .. } => runtime_error(format!(
                "the timeout of the process group has passed: {error}"
            )),
            Error::Mismatch { .. } => MismatchError::new_err(error.to_string()),
            _ => runtime_error(error),
        }),
    }
}

/// The runtime asks this of a waiting thread every few milliseconds.
pub fn is_interrupted() -> bool {
    let Some(limit) = WAIT.with_borrow(|wait| wait.as_ref().map(|wait| wait.limit)) else {
        return false;
    };
    let exception = match limit {
        Some((start, limit)) if start.elapsed() > limit => Some(runtime_error(format!(
            "timed out after {limit:?}, waiting for the other ranks"
        ))),
        _ => Python::try_attach(|py| py.check_signals().err()).flatten(),
    };
    WAIT.with_borrow_mut(|wait| {
        wait.as_mut().is_some_and(|wait| {
            wait.exception = wait.exception.take().or(exception);
            wait.exception.is_some()
        })
    })
}

pub fn runtime_error(error: impl ToString) -> PyErr {
    PyRuntimeError::new_err(error.to_string())
}
