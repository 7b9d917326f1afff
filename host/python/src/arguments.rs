//! Python's names and counts as the crates' types.

use std::fmt::Display;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardwright_det_pipeline::{DType, Op};

pub fn value_error(error: impl Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}

/// The fields of `shardwright.torch._program.Request`.
#[derive(FromPyObject)]
pub struct Request {
    pub collective: String,
    #[pyo3(from_py_with = dtype)]
    pub dtype: DType,
    #[pyo3(from_py_with = op)]
    pub op: Op,
    pub wide: bool,
    pub elements: u64,
    pub in_place: bool,
    pub root: u32,
    pub counts: Option<Vec<u64>>,
    pub received_counts: Option<Vec<u64>>,
    pub leaves: Option<Vec<u64>>,
}

fn dtype(name: &Bound<'_, PyAny>) -> PyResult<DType> {
    named(name, DType::ALL)
}

fn op(name: &Bound<'_, PyAny>) -> PyResult<Op> {
    named(name, Op::ALL)
}

fn named<T: Copy + Display>(name: &Bound<'_, PyAny>, choices: &[T]) -> PyResult<T> {
    let name: String = name.extract()?;
    let found = choices.iter().find(|choice| choice.to_string() == name);
    found
        .copied()
        .ok_or_else(|| value_error(format!("{name:?} is not a known type or operation")))
}

/// The running totals of `counts`, which is how a `Partition` takes them.
pub fn ends(counts: &[u64]) -> Vec<u64> {
    let add = |total: &mut u64, &count: &u64| {
        *total = total.saturating_add(count);
        Some(*total)
    };
    counts.iter().scan(0, add).collect()
}
