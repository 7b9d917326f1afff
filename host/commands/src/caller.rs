//! Whom a command speaks to while it works.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use crate::Error;

/// How much a [`Remark`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// Something was inferred or passed over.
    Note,
    /// The result may not be what was meant.
    Warning,
}

/// Something that a command says beside its report. The text may hold names from files, unescaped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remark {
    /// How much it matters.
    pub severity: Severity,
    /// What it says.
    pub text: String,
}

/// Hears a command's remarks as they arise, and so before any long work. It may also follow the work,
/// and stop it.
pub trait Caller: Sync {
    /// Takes one remark.
    fn remark(&self, remark: Remark);

    /// Work on so many bytes starts. The command calls the result with each amount that it has done, and
    /// drops it at the end.
    fn progress(&self, _total_bytes: u64) -> Box<dyn Fn(u64) + Sync + '_> {
        Box::new(|_| {})
    }

    /// Once this is set, a command writes no further file, and ends at its next chance. A search has
    /// none before its end.
    fn stop_flag(&self) -> Option<Arc<AtomicBool>> {
        None
    }
}

impl dyn Caller + '_ {
    /// Makes a remark.
    pub fn say(&self, severity: Severity, text: impl Display) {
        self.remark(Remark {
            severity,
            text: text.to_string(),
        });
    }

    pub(crate) fn check_not_stopped(&self) -> Result<(), Error> {
        match self.stop_flag() {
            Some(stop) if stop.load(Ordering::Relaxed) => Err(Error::Stopped),
            _ => Ok(()),
        }
    }
}

/// A [`Caller`] that keeps the remarks.
#[derive(Debug, Default)]
pub struct Collector {
    remarks: Mutex<Vec<Remark>>,
    stop: Arc<AtomicBool>,
}

impl Collector {
    /// The remarks, in the order that they were made.
    pub fn into_remarks(self) -> Vec<Remark> {
        self.remarks
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl Caller for Collector {
    fn remark(&self, remark: Remark) {
        self.remarks
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(remark);
    }

    fn stop_flag(&self) -> Option<Arc<AtomicBool>> {
        Some(self.stop.clone())
    }
}
