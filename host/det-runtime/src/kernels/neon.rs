//! Vectors of one NEON register.
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "every operation has the one reason of its trait: NEON exists, and pointers cover a vector"
)]

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use shardwright_det_pipeline::arithmetic::{Bf16, F16};

use super::Tree;
use super::tree::{self, Format, Vector};

/// Reduces as many elements as fill vectors, and returns their number.
///
/// # Safety
/// As for `Simd::reduce`, and the processor has NEON.
#[target_feature(enable = "neon")]
pub unsafe fn reduce(tree: &Tree<'_>) -> usize {
    let done = tree::reduce_floats::<float32x4_t, float64x2_t, 8>(tree, 0);
    tree::reduce_floats::<float32x4_t, float64x2_t, 1>(tree, done)
}

macro_rules! vector {
    ($name:ident of $lanes:literal $float:ident, $nan:expr, $divide:item
     $add:ident $min:ident $max:ident $equal:ident $select:ident $splat:ident) => {
        impl Vector for $name {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                $add(self, other)
            }

            // FMIN and FMAX are IEEE 754-2019's minimum and maximum.
            #[inline(always)]
            unsafe fn minimum(self, other: Self) -> Self {
                $min(self, other)
            }

            #[inline(always)]
            unsafe fn maximum(self, other: Self) -> Self {
                $max(self, other)
            }

            #[inline(always)]
            unsafe fn fix_nans(self) -> Self {
                $select($equal(self, self), self, $splat($float::from_bits($nan)))
            }

            #[inline(always)]
            $divide
        }

        tree::native_format!($name, $float);
    };
}

vector! {
    float32x4_t of 4 f32, 0x7fc0_0000,
    unsafe fn divide(self, divisor: f64, narrows: bool) -> Self {
        transmute::<[f32; 4], Self>(tree::divide_lanes(transmute::<Self, [f32; 4]>(self), divisor, narrows))
    }
    vaddq_f32 vminq_f32 vmaxq_f32 vceqq_f32 vbslq_f32 vdupq_n_f32
}

vector! {
    float64x2_t of 2 f64, 0x7ff8 << 48,
    unsafe fn divide(self, divisor: f64, _: bool) -> Self {
        vdivq_f64(self, vdupq_n_f64(divisor))
    }
    vaddq_f64 vminq_f64 vmaxq_f64 vceqq_f64 vbslq_f64 vdupq_n_f64
}

// The intrinsics for these two conversions are not stable in our oldest Rust.
#[inline(always)]
unsafe fn from_f16(bits: uint16x4_t) -> float32x4_t {
    let value;
    asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) value, in(vreg) bits, options(pure, nomem, nostack));
    value
}

#[inline(always)]
unsafe fn to_f16(value: float32x4_t) -> uint16x4_t {
    let bits;
    asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) bits, in(vreg) value, options(pure, nomem, nostack));
    bits
}

impl Format<float32x4_t> for F16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> float32x4_t {
        from_f16(from.cast::<uint16x4_t>().read_unaligned())
    }

    #[inline(always)]
    unsafe fn store(to: *mut Self, value: float32x4_t) {
        to.cast::<uint16x4_t>().write_unaligned(to_f16(value));
    }

    #[inline(always)]
    unsafe fn round(value: float32x4_t) -> float32x4_t {
        from_f16(to_f16(value))
    }
}

impl Format<float32x4_t> for Bf16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> float32x4_t {
        vreinterpretq_f32_u32(vshll_n_u16::<16>(
            from.cast::<uint16x4_t>().read_unaligned(),
        ))
    }

    #[inline(always)]
    unsafe fn store(to: *mut Self, value: float32x4_t) {
        to.cast::<uint16x4_t>()
            .write_unaligned(vshrn_n_u32::<16>(vreinterpretq_u32_f32(value)));
    }

    // The NaNs that reach this have no low bits, so the carry cannot turn them into numbers.
    #[inline(always)]
    unsafe fn round(value: float32x4_t) -> float32x4_t {
        let bits = vreinterpretq_u32_f32(value);
        let odd = vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1));
        let carried = vaddq_u32(vaddq_u32(bits, vdupq_n_u32(0x7fff)), odd);
        vreinterpretq_f32_u32(vandq_u32(carried, vdupq_n_u32(0xffff_0000)))
    }
}
