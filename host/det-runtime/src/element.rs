//! The types that can be reduced.

use half::{bf16, f16};
use shardwright_det_pipeline::DType;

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
