//! Python's names and counts as the crates' types.

use std::fmt::Display;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardwright_det_pipeline::{DType, Op};

pub fn value_error(error: impl Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}

pub fn dtype(name: &str) -> PyResult<DType> {
    let found = DType::ALL.iter().find(|dtype| dtype.name() == name);
    found
        .copied()
        .ok_or_else(|| value_error(format!("there is no element type {name:?}")))
}

pub fn op(name: &str) -> PyResult<Op> {
    let found = Op::ALL.iter().find(|op| op.name() == name);
    found
        .copied()
        .ok_or_else(|| value_error(format!("there is no operation {name:?}")))
}

/// The running totals of `counts`, which is how a `Partition` takes them.
pub fn ends(counts: &[u64]) -> Vec<u64> {
    let add = |total: &mut u64, &count: &u64| {
        *total = total.saturating_add(count);
        Some(*total)
    };
    counts.iter().scan(0, add).collect()
}
