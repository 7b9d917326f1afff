//! The types that can be reduced.

use std::fmt;

use half::{bf16, f16};
use shardwright_det_pipeline::{DType, Op};

use crate::{Error, Reduce};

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
elements!(
    i8 = I8,
    i16 = I16,
    i32 = I32,
    i64 = I64,
    u8 = U8,
    u16 = U16,
    u32 = U32,
    u64 = U64
);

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

    /// Bytes in one element.
    pub const fn size(self) -> u64 {
        match self {
            Self::Number(_) | Self::Bool => self.part().size(),
            Self::Complex(part) => 2 * part.size(),
        }
    }

    /// The reduction of the [`part`](Self::part)s that amounts to `how` on the elements. Use it to
    /// feed such elements to an [`Accumulator`](crate::Accumulator).
    ///
    /// # Errors
    /// Booleans have no mean, and complex numbers no minimum or maximum.
    #[inline]
    pub fn reduce_parts(self, how: Reduce) -> Result<Reduce, Error> {
        match (self, how.op) {
            (Self::Bool, Op::Mean) | (Self::Complex(_), Op::Min | Op::Max) => {
                Err(Error::Setup(format!("{self} has no {}", how.op)))
            }
            (Self::Bool, Op::Sum) => Ok(Reduce { op: Op::Max, ..how }),
            _ => Ok(how),
        }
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
