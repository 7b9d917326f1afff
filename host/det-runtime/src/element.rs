//! The types that can be reduced, and how.

use std::fmt;

use half::{bf16, f16};
use shardwright_det_pipeline::{DType, Error, Op, Order, Reduction};

/// A type that collectives take: the floats, including [`f16`](struct@f16) and [`bf16`], and the
/// integers of 8 to 64 bits.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// Its name in schedules.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f64 = F64, f32 = F32, f16 = F16, bf16 = Bf16);
elements!(i8 = I8, i16 = I16, i32 = I32, i64 = I64);
elements!(u8 = U8, u16 = U16, u32 = U32, u64 = U64);

/// The type of the elements in a buffer of bytes, for [`run_bytes`](crate::Communicator::run_bytes).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// A real number or an integer.
    Number(DType),
    /// One byte, 0 or 1. As in PyTorch, a sum or a maximum is "or", and a minimum is "and".
    Bool,
    /// A real and an imaginary part, each of this type. It has a sum and a mean.
    Complex(DType),
}

impl ElementType {
    /// The type of the numbers that an element is stored as.
    pub const fn part(self) -> DType {
        match self {
            Self::Number(dtype) | Self::Complex(dtype) => dtype,
            Self::Bool => DType::U8,
        }
    }

    /// How many parts an element is stored as.
    pub(crate) const fn part_count(self) -> u64 {
        if matches!(self, Self::Complex(_)) {
            2
        } else {
            1
        }
    }

    /// Bytes in one element.
    pub const fn size(self) -> u64 {
        self.part_count() * self.part().size()
    }
}

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        Self::Number(dtype)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(dtype) => dtype.fmt(f),
            Self::Bool => f.write_str("bool"),
            Self::Complex(part) => write!(f, "complex {part}"),
        }
    }
}

/// Evaluates an expression with a type name bound to the [`Element`] of a [`DType`] that is only
/// known at run time.
///
/// ```
/// use shardwright_det_runtime::{DType, with_element};
///
/// assert_eq!(with_element!(DType::Bf16, T => size_of::<T>()), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $name:ident => $body:expr) => {
        $crate::with_element!(@each $dtype, $name, $body,
            F64 f64, F32 f32, F16 $crate::f16, Bf16 $crate::bf16,
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64)
    };
    (@each $dtype:expr, $name:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $name = $type;
                $body
            })*
            other => unreachable!("{other} is newer than this runtime"),
        }
    };
}

/// How to reduce. These three choices, and the leaves, decide the bits.
///
/// An [`Op`] converts into one in the canonical order that rounds to the element type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Reduce {
    pub(crate) op: Op,
    pub(crate) order: Order,
    pub(crate) wide: bool,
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
