//! An open checkpoint.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use shardwright_commands::{Collector, InspectRequest};
use shardwright_reshard_io::{self as io, TensorInfo};

use crate::arguments::value_error;
use crate::boxes::{Description, Placements, PlainBox, describe, layout_of, region};
use crate::commands::{exception, interruptible, request};
use crate::memory::Memory;

#[pyclass(frozen)]
pub struct Checkpoint(io::Checkpoint);

impl Checkpoint {
    fn tensor(&self, name: &str) -> PyResult<&TensorInfo> {
        let missing = || pyo3::exceptions::PyKeyError::new_err(name.to_owned());
        self.0.tensor(name).ok_or_else(missing)
    }
}

/// A new `bytearray`, filled without the interpreter's lock.
fn filled<'py>(
    py: Python<'py>,
    len: u64,
    fill: impl FnOnce(&mut [u8]) -> Result<(), io::Error> + Send,
) -> PyResult<Bound<'py, PyByteArray>> {
    PyByteArray::new_with(py, len.try_into()?, |bytes| {
        py.detach(|| fill(bytes)).map_err(exception)
    })
}

#[pymethods]
impl Checkpoint {
    /// `keywords` are those of `inspect`.
    #[new]
    fn new(py: Python<'_>, keywords: &str) -> PyResult<Self> {
        let request: InspectRequest = request(keywords).map_err(exception)?;
        interruptible(py, None, move || request.open(&Collector::default())).map(Self)
    }

    /// As the JSON of `inspect` spells it.
    fn format(&self) -> PyResult<String> {
        let name = serde_json::to_value(self.0.format()).map_err(value_error)?;
        Ok(name.as_str().unwrap_or_default().into())
    }

    fn notes(&self) -> Vec<String> {
        self.0.notes().into()
    }

    fn tensors(&self) -> Vec<Description> {
        self.0.tensors().map(describe).collect()
    }

    fn place(&self, py: Python<'_>, keywords: &str) -> PyResult<Placements> {
        let options = layout_of(keywords)?;
        let placed = py.detach(|| self.0.placements(&options));
        placed.map(Placements).map_err(exception)
    }

    fn read<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyByteArray>> {
        let tensor = self.tensor(name)?;
        filled(py, tensor.bytes(), |bytes| {
            self.0.load(name, tensor.dtype(), bytes)
        })
    }

    fn read_shard<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        placements: &Placements,
        rank: u32,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let dtype = self.tensor(name)?.dtype();
        let shard = placements
            .0
            .tensor(name)
            .and_then(|tensor| tensor.shard(rank));
        let shard =
            shard.ok_or_else(|| value_error(format!("rank {rank} holds none of {name:?}")))?;
        let array = TensorInfo::new(name, dtype, shard.shape()).map_err(exception)?;
        filled(py, array.bytes(), |bytes| {
            self.0.load_shard(name, dtype, &shard, bytes)
        })
    }

    fn read_box(
        &self,
        py: Python<'_>,
        name: &str,
        part: PlainBox,
        mut memory: Memory,
    ) -> PyResult<()> {
        memory.check()?;
        let region = region(&part)?;
        py.detach(|| self.0.load_region(name, &region, &mut memory))
            .map_err(exception)
    }
}
