//! Whom a checkpoint command speaks to beside its output: a terminal, or a caller in this process.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use crate::output::printable;

struct Caller {
    remarks: Vec<String>,
    stop: Option<Arc<AtomicBool>>,
}

thread_local! {
    static CALLER: RefCell<Option<Caller>> = const { RefCell::new(None) };
}

/// Runs `work`, and returns the remarks that it made in place of printing them.
pub fn serve<T>(stop: Option<Arc<AtomicBool>>, work: impl FnOnce() -> T) -> (T, Vec<String>) {
    let remarks = Vec::new();
    CALLER.set(Some(Caller { remarks, stop }));
    let result = work();
    let remarks = CALLER.take().map(|caller| caller.remarks);
    (result, remarks.unwrap_or_default())
}

/// What the caller sets to end the command early.
pub fn stop_flag() -> Option<Arc<AtomicBool>> {
    CALLER.with_borrow(|caller| caller.as_ref()?.stop.clone())
}

/// Says something that is no part of the result. `kind` is `note` or `warning`.
pub fn remark(kind: &str, message: impl Display) {
    let message = printable(&message.to_string());
    CALLER.with_borrow_mut(|caller| match caller {
        Some(caller) => caller.remarks.push(message),
        // A closed standard error must not stop the work.
        None => _ = writeln!(std::io::stderr(), "{kind}: {message}"),
    });
}
