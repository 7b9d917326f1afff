//! Settings of a communicator, and of one reduction.

use std::time::Duration;

use shardwright_det_pipeline::{DType, Error, Op, Order, Reduction};

use crate::Simd;

/// Settings of a communicator. None of them changes a bit of any result.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Options {
    pub(crate) timeout: Duration,
    pub(crate) scratch_bytes: u64,
    pub(crate) simd: Simd,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(600),
            scratch_bytes: 4 << 20,
            simd: Simd::detect(),
        }
    }
}

impl Options {
    /// How long to wait for another rank, at the start and at any point of a call; ten minutes by
    /// default. A rank that has died is noticed without it.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        // A century is as good as for ever, and keeps deadlines from overflowing.
        Self {
            timeout: timeout.min(Duration::from_secs(100 * 365 * 86_400)),
            ..self
        }
    }

    /// The scratch of each rank, whatever the size of a message; 4 MiB by default, and the same on
    /// all ranks. A rank also takes 0.3 MiB for flags, small messages and its outbox.
    pub fn with_scratch_bytes(self, scratch_bytes: u64) -> Self {
        Self {
            scratch_bytes,
            ..self
        }
    }

    /// Which kernels to use; the fastest that the processor has by default.
    pub fn with_simd(self, simd: Simd) -> Self {
        Self { simd, ..self }
    }
}

/// How to reduce. These three choices, and the leaves, decide the bits.
///
/// An [`Op`] converts into one in the canonical order that rounds to the element type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Reduce {
    op: Op,
    pub(crate) order: Order,
    wide: bool,
}

impl Reduce {
    /// `op` in the canonical order, rounding to the element type after every step.
    pub fn new(op: Op) -> Self {
        Self {
            op,
            ..Self::default()
        }
    }

    /// Chooses the bracketing.
    pub fn with_order(self, order: Order) -> Self {
        Self { order, ..self }
    }

    /// Keeps the partial sums of f16 or bf16 in f32, and rounds once.
    pub fn accumulate_in_f32(self) -> Self {
        Self { wide: true, ..self }
    }

    #[inline]
    pub(crate) fn of(self, dtype: DType) -> Result<Reduction, Error> {
        let reduction = Reduction::new(dtype, self.op)?;
        if self.wide {
            reduction.accumulate_in_f32()
        } else {
            Ok(reduction)
        }
    }
}

impl From<Op> for Reduce {
    fn from(op: Op) -> Self {
        Self::new(op)
    }
}
