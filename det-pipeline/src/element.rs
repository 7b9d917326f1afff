//! What is reduced, and how.

use core::fmt;

use crate::Error;

/// The type of an element. Integers wrap on overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is the type of its name")]
pub enum DType {
    F64,
    F32,
    F16,
    Bf16,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

impl DType {
    /// Every type, floats first.
    pub const ALL: &[Self] = &[
        Self::F64,
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::I8,
        Self::I16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::U16,
        Self::U32,
        Self::U64,
    ];

    /// Bytes in one element.
    pub const fn size(self) -> u64 {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether additions round.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F64 | Self::F32 | Self::F16 | Self::Bf16)
    }

    /// The lower-case name, such as `bf16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F64 => "f64",
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I8 => "i8",
            Self::I16 => "i16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::U16 => "u16",
            Self::U32 => "u32",
            Self::U64 => "u64",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How leaves are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
pub enum Op {
    /// Addition, rounded to nearest with ties to even after every step.
    #[default]
    Sum,
    /// The sum, divided by the number of leaves in f64 and rounded once.
    Mean,
    /// IEEE 754-2019 `minimum`: a NaN wins, and −0 is below +0.
    Min,
    /// IEEE 754-2019 `maximum`.
    Max,
}

impl Op {
    /// Every operation.
    pub const ALL: &[Self] = &[Self::Sum, Self::Mean, Self::Min, Self::Max];

    /// The lower-case name, such as `mean`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Sum => "sum",
            Self::Mean => "mean",
            Self::Min => "min",
            Self::Max => "max",
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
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
