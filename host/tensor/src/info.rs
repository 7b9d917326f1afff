//! What a tensor is, apart from its data.

use std::sync::Arc;

use shardwright_reshard_math::{CopyError, Dims, Shard};

use crate::Dtype;
use crate::error::{Error, Result};

/// A tensor's name, element type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    name: Arc<str>,
    dtype: Dtype,
    shape: Dims,
    bytes: u64,
}

impl TensorInfo {
    /// Describes a tensor.
    ///
    /// # Errors
    /// If it has more than 8 dimensions, or its size overflows or is not a whole number of bytes.
    pub fn new(name: &str, dtype: Dtype, shape: &[u64]) -> Result<Self> {
        let shape = Dims::new(shape).map_err(|error| Error::tensor(name, error))?;
        Self::with_shape(name.into(), dtype, shape)
    }

    /// The same, with a name that is shared and a shape that is checked.
    ///
    /// # Errors
    /// If its size overflows or is not a whole number of bytes.
    pub fn with_shape(name: Arc<str>, dtype: Dtype, shape: Dims) -> Result<Self> {
        match dtype.size().bytes_for(shape.elements()) {
            Ok(bytes) => Ok(Self {
                name,
                dtype,
                shape,
                bytes,
            }),
            Err(CopyError::InsideByte) => Err(Error::tensor(
                &name,
                format!("{dtype} {shape:?} ends inside a byte"),
            )),
            Err(error) => Err(Error::tensor(&name, error)),
        }
    }

    /// The array that holds one shard of this tensor.
    ///
    /// # Errors
    /// As [`TensorInfo::with_shape`].
    pub fn of_shard(&self, shard: &Shard<'_>) -> Result<Self> {
        Self::with_shape(self.name.clone(), self.dtype, *shard.shape())
    }

    /// Refuses a buffer that is not the size of its data.
    ///
    /// # Errors
    /// With both sizes.
    pub fn check_buffer(&self, buffer: &[u8]) -> Result<()> {
        let Self {
            name,
            dtype,
            shape,
            bytes,
        } = self;
        if buffer.len() as u64 != *bytes {
            let problem = format!(
                "the shard is {dtype} {shape:?}, or {bytes} bytes, but the buffer has {}",
                buffer.len()
            );
            return Err(Error::tensor(name, problem));
        }
        Ok(())
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name, to be shared.
    pub fn shared_name(&self) -> &Arc<str> {
        &self.name
    }

    /// The shape, as regions and layouts take it.
    pub fn dims(&self) -> Dims {
        self.shape
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The length of each dimension; a scalar has none.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The size of its data.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}
