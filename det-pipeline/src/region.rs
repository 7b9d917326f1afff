//! The memory that steps name.

use core::fmt;
use core::ops::Range;

use crate::{DType, Error};

/// One of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Buffer {
    /// One of the rank's partial sums, in leaf order; number 0 is all that a rank with one leaf
    /// has. Inputs are only read, and a job that is in place has none.
    Input(u8),
    /// The result. In place, it also holds the input at the start.
    Output,
    /// Working memory, which starts uninitialised.
    Scratch,
}

impl fmt::Display for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Input(0) => f.write_str("input"),
            Self::Input(part) => write!(f, "input{part}"),
            Self::Output => f.write_str("output"),
            Self::Scratch => f.write_str("scratch"),
        }
    }
}

/// Consecutive elements of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub struct Region {
    /// Which buffer.
    pub buffer: Buffer,
    /// The type of the elements. One scratch buffer may hold regions of two types.
    pub dtype: DType,
    /// The first element, counting elements of `dtype` from the start of the buffer.
    pub start: u64,
    /// The number of elements, which is never zero in our schedules.
    pub len: u64,
}

impl Region {
    #[cfg(feature = "alloc")]
    pub(crate) const fn of_bytes(buffer: Buffer, bytes: Range<u64>) -> Self {
        Self {
            buffer,
            dtype: DType::U8,
            start: bytes.start,
            len: bytes.end - bytes.start,
        }
    }

    /// Its bytes within the buffer, saturating at `u64::MAX`.
    #[inline]
    pub const fn bytes(&self) -> Range<u64> {
        let start = self.start.saturating_mul(self.dtype.size());
        start..start.saturating_add(self.size())
    }

    /// Its size in bytes, saturating at `u64::MAX`.
    #[inline]
    pub const fn size(&self) -> u64 {
        self.len.saturating_mul(self.dtype.size())
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { buffer, dtype, .. } = self;
        let end = self.start.saturating_add(self.len);
        write!(f, "{buffer}:{dtype}[{}..{end}]", self.start)
    }
}

/// The buffers that one rank must bring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferSizes {
    /// How many input buffers.
    pub inputs: u8,
    /// The size of each of them.
    pub input_bytes: u64,
    /// The size of the output.
    pub output_bytes: u64,
    /// The least size of the scratch, which is the same on every rank.
    pub scratch_bytes: u64,
}

impl BufferSizes {
    /// Checks the sizes, in bytes, of the buffers that an executor was given. The scratch may be larger than needed.
    ///
    /// # Errors
    /// There is another number of inputs, or a buffer has another size.
    pub fn check(
        &self,
        inputs: impl ExactSizeIterator<Item = u64>,
        output: u64,
        scratch: u64,
    ) -> Result<(), Error> {
        if inputs.len() != usize::from(self.inputs) {
            return Err(Error::InputCount {
                given: inputs.len() as u64,
                needed: self.inputs,
            });
        }
        for (part, given) in (0..self.inputs).zip(inputs) {
            Error::check_size(Buffer::Input(part), given, self.input_bytes)?;
        }
        self.check_written(output, scratch)
    }

    pub(crate) fn check_written(&self, output: u64, scratch: u64) -> Result<(), Error> {
        Error::check_size(Buffer::Output, output, self.output_bytes)?;
        let scratch = scratch.min(self.scratch_bytes);
        Error::check_size(Buffer::Scratch, scratch, self.scratch_bytes)
    }
}
