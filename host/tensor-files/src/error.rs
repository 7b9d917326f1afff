//! The errors of `shardwright-tensor`, and saying which file or tensor a problem lies in.

use std::fmt::Display;
use std::path::Path;

pub(crate) use shardwright_tensor::error::{At, Error, Result, shown};

pub(crate) trait Context<T> {
    /// The same result, with an [`Error::Invalid`] for its error.
    fn in_file(self, path: &Path) -> Result<T>;

    /// The same result, with an [`Error::Tensor`] for its error.
    fn in_tensor(self, name: &str) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|problem| Error::invalid(path, problem))
    }

    fn in_tensor(self, name: &str) -> Result<T> {
        self.map_err(|problem| Error::tensor(name, problem))
    }
}

/// The problem with a file that another release of one of our own formats wrote.
pub(crate) fn unknown_version(found: impl Display, known: u64) -> String {
    format!("it is in format version {found}, and this Shardwright reads version {known}")
}

/// A fault in what a file says of one tensor.
pub(crate) fn invalid_tensor(path: &Path, name: &str, problem: impl Display) -> Error {
    Error::invalid(path, Error::tensor(name, problem))
}
