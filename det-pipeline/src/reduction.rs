//! What is reduced, and how.

use crate::{DType, Error};

named_enum! {
    /// How leaves are combined.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
    #[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
    pub enum Op {
        /// Addition, rounded to nearest with ties to even after every step.
        #[default]
        Sum = "sum",
        /// The sum, divided by the number of leaves in f64 and rounded once.
        Mean = "mean",
        /// IEEE 754-2019 `minimum`: a NaN wins, and −0 is below +0.
        Min = "min",
        /// IEEE 754-2019 `maximum`.
        Max = "max",
    }
}

/// An element type, an operation that is defined on it, and the type of its partial sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(try_from = "UncheckedReduction"))]
pub struct Reduction {
    dtype: DType,
    op: Op,
    partial_dtype: DType,
}

impl Reduction {
    /// A sum that rounds to `dtype` after every addition.
    pub const fn sum(dtype: DType) -> Self {
        Self {
            dtype,
            op: Op::Sum,
            partial_dtype: dtype,
        }
    }

    /// `op`, rounding to `dtype` after every step.
    ///
    /// # Errors
    /// Integers have no mean.
    pub const fn new(dtype: DType, op: Op) -> Result<Self, Error> {
        if matches!(op, Op::Mean) && !dtype.is_float() {
            return Err(Error::IntegerMean { dtype });
        }
        Ok(Self {
            dtype,
            op,
            partial_dtype: dtype,
        })
    }

    /// Keeps partial sums in f32 and rounds once, at the end. This changes nothing for f32.
    ///
    /// # Errors
    /// The type is not f16, bf16 or f32.
    pub const fn accumulate_in_f32(self) -> Result<Self, Error> {
        match self.dtype {
            DType::F16 | DType::Bf16 | DType::F32 => Ok(Self {
                partial_dtype: DType::F32,
                ..self
            }),
            dtype => Err(Error::CannotWiden { dtype }),
        }
    }

    /// The type of the leaves and of the result.
    pub const fn dtype(self) -> DType {
        self.dtype
    }

    /// The operation.
    pub const fn op(self) -> Op {
        self.op
    }

    /// The type in which partial sums are kept and sent.
    pub const fn partial_dtype(self) -> DType {
        self.partial_dtype
    }
}

#[cfg(feature = "serde")]
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct UncheckedReduction {
    dtype: DType,
    op: Op,
    partial_dtype: DType,
}

#[cfg(feature = "serde")]
impl TryFrom<UncheckedReduction> for Reduction {
    type Error = Error;

    fn try_from(raw: UncheckedReduction) -> Result<Self, Error> {
        let reduction = Self::new(raw.dtype, raw.op)?;
        match raw.partial_dtype {
            same if same == raw.dtype => Ok(reduction),
            DType::F32 => reduction.accumulate_in_f32(),
            _ => Err(Error::CannotWiden { dtype: raw.dtype }),
        }
    }
}
