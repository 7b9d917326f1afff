//! Vectors of one lane, on the arithmetic that defines the results.

use shardwright_det_pipeline::arithmetic::{Bf16, F16, Scalar};
use shardwright_det_pipeline::{DType, Op};

use super::Tree;
use super::tree::{self, Format, Vector};

/// Enough scalars in a block for the compiler to use whatever vectors the target always has.
const BLOCK: usize = 16;

macro_rules! scalars {
    ($($type:ty: $divide:expr;)*) => {$(
        impl Vector for $type {
            const LANES: usize = 1;
            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                self.combine(other, Op::Sum)
            }
            #[inline(always)]
            unsafe fn minimum(self, other: Self) -> Self {
                self.combine(other, Op::Min)
            }
            #[inline(always)]
            unsafe fn maximum(self, other: Self) -> Self {
                self.combine(other, Op::Max)
            }
            #[inline(always)]
            unsafe fn fix_nans(self) -> Self {
                self.fix_nan()
            }
            #[inline(always)]
            unsafe fn divide(self, divisor: f64, narrows: bool) -> Self {
                $divide(self, divisor, narrows)
            }
        }

        tree::native_format!($type, $type);
    )*};
}

fn no_mean<T>(_: T, _: f64, _: bool) -> T {
    unreachable!("a reduction of integers is never a mean")
}

scalars! {
    f32: |sum, divisor, narrows| tree::divide_lanes([sum], divisor, narrows)[0];
    f64: |sum: f64, divisor: f64, _| sum / divisor;
    i8: no_mean; i16: no_mean; i32: no_mean; i64: no_mean;
    u8: no_mean; u16: no_mean; u32: no_mean; u64: no_mean;
}

macro_rules! narrow_floats {
    ($($type:ty),*) => {$(
        impl Format<f32> for $type {
            #[inline(always)]
            unsafe fn load(from: *const Self) -> f32 {
                // SAFETY: the caller passes a readable element.
                unsafe { from.read_unaligned() }.to_f32()
            }
            #[inline(always)]
            unsafe fn store(to: *mut Self, value: f32) {
                // SAFETY: the caller passes a writable element.
                unsafe { to.write_unaligned(Self::from_f32(value)) }
            }
            #[inline(always)]
            unsafe fn round(value: f32) -> f32 {
                Self::from_f32(value).to_f32()
            }
        }
    )*};
}
narrow_floats!(F16, Bf16);

/// Reduces the elements from `from` on.
///
/// # Safety
/// As for `Simd::reduce`.
#[inline]
pub unsafe fn reduce(tree: &Tree<'_>, mut from: usize) {
    // SAFETY: the caller's promise is passed on.
    unsafe {
        if tree.len - from >= BLOCK {
            from = reduce_blocks::<BLOCK>(tree, from);
        }
        reduce_blocks::<1>(tree, from);
    }
}

#[inline(never)]
unsafe fn reduce_blocks<const N: usize>(tree: &Tree<'_>, from: usize) -> usize {
    // SAFETY: each arm names the type that the tree has, and scalars run anywhere.
    unsafe {
        match tree.source_dtype {
            DType::I8 => tree::reduce::<i8, i8, i8, i8, N>(tree, from),
            DType::I16 => tree::reduce::<i16, i16, i16, i16, N>(tree, from),
            DType::I32 => tree::reduce::<i32, i32, i32, i32, N>(tree, from),
            DType::I64 => tree::reduce::<i64, i64, i64, i64, N>(tree, from),
            DType::U8 => tree::reduce::<u8, u8, u8, u8, N>(tree, from),
            DType::U16 => tree::reduce::<u16, u16, u16, u16, N>(tree, from),
            DType::U32 => tree::reduce::<u32, u32, u32, u32, N>(tree, from),
            DType::U64 => tree::reduce::<u64, u64, u64, u64, N>(tree, from),
            _ => tree::reduce_floats::<f32, f64, N>(tree, from),
        }
    }
}
