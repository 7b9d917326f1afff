//! Vectors of two AVX2 registers, so that 16-bit floats load and store a whole register.
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "every operation has the one reason of its trait: AVX2 and F16C exist, and pointers cover a vector"
)]

use std::arch::x86_64::*;
use std::mem::transmute;

use shardwright_det_pipeline::arithmetic::{Bf16, F16};

use super::lines::{self, Line};
use super::tree::{self, Format, Vector};
use super::{Move, Tree};

/// Reduces as many elements as fill vectors, and returns their number.
///
/// # Safety
/// As for `Simd::reduce`, and the processor has AVX2 and F16C.
#[target_feature(enable = "avx2,f16c")]
pub unsafe fn reduce(tree: &Tree<'_>) -> usize {
    let done = tree::reduce_floats::<Singles, Doubles, 4>(tree, 0);
    tree::reduce_floats::<Singles, Doubles, 1>(tree, done)
}

/// # Safety
/// As for `lines::whole_lines`, and the processor has AVX2.
#[target_feature(enable = "avx2")]
pub unsafe fn move_lines(what: Move, bytes: usize) -> usize {
    lines::whole_lines::<Singles>(what, bytes)
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Singles(__m256, __m256);

impl Line for Singles {
    #[inline(always)]
    unsafe fn stream(to: *mut u8, line: Self) {
        _mm256_stream_ps(to.cast(), line.0);
        _mm256_stream_ps(to.add(32).cast(), line.1);
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Doubles(__m256d, __m256d);

macro_rules! vector {
    ($name:ident of $lanes:literal $float:ident, $nan:expr, $divide:item
     $add:ident $min:ident $max:ident $and:ident $or:ident $cmp:ident $blend:ident $splat:ident) => {
        impl Vector for $name {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn add(self, b: Self) -> Self {
                Self($add(self.0, b.0), $add(self.1, b.1))
            }

            // The instruction returns its second operand for two zeros or any NaN. Or-ing both
            // orders prefers -0 and keeps a NaN.
            #[inline(always)]
            unsafe fn minimum(self, b: Self) -> Self {
                Self($or($min(self.0, b.0), $min(b.0, self.0)), $or($min(self.1, b.1), $min(b.1, self.1)))
            }

            // And-ing prefers +0 but may lose a NaN, which the comparison's all-ones puts back.
            #[inline(always)]
            unsafe fn maximum(self, b: Self) -> Self {
                Self(
                    $or($and($max(self.0, b.0), $max(b.0, self.0)), $cmp::<_CMP_UNORD_Q>(self.0, b.0)),
                    $or($and($max(self.1, b.1), $max(b.1, self.1)), $cmp::<_CMP_UNORD_Q>(self.1, b.1)),
                )
            }

            #[inline(always)]
            unsafe fn fix_nans(self) -> Self {
                let nan = $splat($float::from_bits($nan));
                Self(
                    $blend(self.0, nan, $cmp::<_CMP_UNORD_Q>(self.0, self.0)),
                    $blend(self.1, nan, $cmp::<_CMP_UNORD_Q>(self.1, self.1)),
                )
            }

            #[inline(always)]
            $divide
        }

        tree::native_format!($name, $float);
    };
}

vector! {
    Singles of 16 f32, 0x7fc0_0000,
    unsafe fn divide(self, divisor: f64, narrows: bool) -> Self {
        transmute::<[f32; 16], Self>(tree::divide_lanes(transmute::<Self, [f32; 16]>(self), divisor, narrows))
    }
    _mm256_add_ps _mm256_min_ps _mm256_max_ps _mm256_and_ps _mm256_or_ps _mm256_cmp_ps
    _mm256_blendv_ps _mm256_set1_ps
}

vector! {
    Doubles of 8 f64, 0x7ff8 << 48,
    unsafe fn divide(self, divisor: f64, _: bool) -> Self {
        let divisor = _mm256_set1_pd(divisor);
        Self(_mm256_div_pd(self.0, divisor), _mm256_div_pd(self.1, divisor))
    }
    _mm256_add_pd _mm256_min_pd _mm256_max_pd _mm256_and_pd _mm256_or_pd _mm256_cmp_pd
    _mm256_blendv_pd _mm256_set1_pd
}

#[inline(always)]
unsafe fn to_f16(value: __m256) -> __m128i {
    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value)
}

impl Format<Singles> for F16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> Singles {
        let low = _mm_loadu_si128(from.cast());
        let high = _mm_loadu_si128(from.add(8).cast());
        Singles(_mm256_cvtph_ps(low), _mm256_cvtph_ps(high))
    }

    #[inline(always)]
    unsafe fn store(to: *mut Self, value: Singles) {
        _mm_storeu_si128(to.cast(), to_f16(value.0));
        _mm_storeu_si128(to.add(8).cast(), to_f16(value.1));
    }

    #[inline(always)]
    unsafe fn round(value: Singles) -> Singles {
        Singles(
            _mm256_cvtph_ps(to_f16(value.0)),
            _mm256_cvtph_ps(to_f16(value.1)),
        )
    }
}

/// Packing and unpacking work within each half of a register; this order of quarters undoes that.
const SWAP_MIDDLE_QUARTERS: i32 = 0b11_01_10_00;

/// The NaNs that reach this have no low bits, so the carry cannot turn them into numbers.
#[inline(always)]
unsafe fn round_to_bf16(value: __m256) -> __m256 {
    let bits = _mm256_castps_si256(value);
    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
    let carried = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
    _mm256_castsi256_ps(_mm256_and_si256(carried, _mm256_set1_epi32(!0xffff)))
}

impl Format<Singles> for Bf16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> Singles {
        let bits =
            _mm256_permute4x64_epi64::<SWAP_MIDDLE_QUARTERS>(_mm256_loadu_si256(from.cast()));
        let zero = _mm256_setzero_si256();
        Singles(
            _mm256_castsi256_ps(_mm256_unpacklo_epi16(zero, bits)),
            _mm256_castsi256_ps(_mm256_unpackhi_epi16(zero, bits)),
        )
    }

    #[inline(always)]
    unsafe fn store(to: *mut Self, value: Singles) {
        let low = _mm256_srli_epi32::<16>(_mm256_castps_si256(value.0));
        let high = _mm256_srli_epi32::<16>(_mm256_castps_si256(value.1));
        let packed =
            _mm256_permute4x64_epi64::<SWAP_MIDDLE_QUARTERS>(_mm256_packus_epi32(low, high));
        _mm256_storeu_si256(to.cast(), packed);
    }

    #[inline(always)]
    unsafe fn round(value: Singles) -> Singles {
        Singles(round_to_bf16(value.0), round_to_bf16(value.1))
    }
}
