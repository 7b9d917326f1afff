//! Vectors of one AVX-512 register, which is a whole cache line.
#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "every operation has the one reason of its trait: AVX-512 F and DQ exist, and pointers cover a vector"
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
/// As for `Simd::reduce`, and the processor has AVX-512 F and DQ.
#[target_feature(enable = "avx512f,avx512dq")]
pub unsafe fn reduce(tree: &Tree<'_>) -> usize {
    // Longer blocks load and store in bursts, which is slower on lines that other cores hold.
    let done = tree::reduce_floats::<__m512, __m512d, 4>(tree, 0);
    tree::reduce_floats::<__m512, __m512d, 1>(tree, done)
}

/// # Safety
/// As for `lines::whole_lines`, and the processor has AVX-512 F and DQ.
#[target_feature(enable = "avx512f,avx512dq")]
pub unsafe fn move_lines(what: Move, bytes: usize) -> usize {
    lines::whole_lines::<__m512>(what, bytes)
}

macro_rules! vector {
    ($name:ident of $lanes:literal $float:ident, $nan:expr, $divide:item
     $add:ident $min:ident $max:ident $and:ident $or:ident $cmp:ident $blend:ident $splat:ident) => {
        impl Vector for $name {
            const LANES: usize = $lanes;

            #[inline(always)]
            unsafe fn add(self, b: Self) -> Self {
                $add(self, b)
            }

            // As with AVX2, or-ing both orders prefers -0 and keeps a NaN.
            #[inline(always)]
            unsafe fn minimum(self, b: Self) -> Self {
                $or($min(self, b), $min(b, self))
            }

            // And-ing prefers +0 but may lose a NaN, which the blend puts back.
            #[inline(always)]
            unsafe fn maximum(self, b: Self) -> Self {
                let greater = $and($max(self, b), $max(b, self));
                $blend($cmp::<_CMP_UNORD_Q>(self, b), greater, $splat($float::from_bits($nan)))
            }

            #[inline(always)]
            unsafe fn fix_nans(self) -> Self {
                $blend($cmp::<_CMP_UNORD_Q>(self, self), self, $splat($float::from_bits($nan)))
            }

            #[inline(always)]
            $divide
        }

        tree::native_format!($name, $float);
    };
}

vector! {
    __m512 of 16 f32, 0x7fc0_0000,
    unsafe fn divide(self, divisor: f64, narrows: bool) -> Self {
        transmute::<[f32; 16], Self>(tree::divide_lanes(transmute::<Self, [f32; 16]>(self), divisor, narrows))
    }
    _mm512_add_ps _mm512_min_ps _mm512_max_ps _mm512_and_ps _mm512_or_ps _mm512_cmp_ps_mask
    _mm512_mask_blend_ps _mm512_set1_ps
}

vector! {
    __m512d of 8 f64, 0x7ff8 << 48,
    unsafe fn divide(self, divisor: f64, _: bool) -> Self {
        _mm512_div_pd(self, _mm512_set1_pd(divisor))
    }
    _mm512_add_pd _mm512_min_pd _mm512_max_pd _mm512_and_pd _mm512_or_pd _mm512_cmp_pd_mask
    _mm512_mask_blend_pd _mm512_set1_pd
}

impl Format<__m512> for F16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> __m512 {
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast()))
    }

    #[inline(always)]
    unsafe fn store(to: *mut Self, value: __m512) {
        _mm256_storeu_si256(
            to.cast(),
            _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value),
        );
    }

    #[inline(always)]
    unsafe fn round(value: __m512) -> __m512 {
        _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value))
    }
}

impl Format<__m512> for Bf16 {
    #[inline(always)]
    unsafe fn load(from: *const Self) -> __m512 {
        let bits = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(bits))
    }

    #[inline(always)]
    unsafe fn store(to: *mut Self, value: __m512) {
        let bits = _mm512_srli_epi32::<16>(_mm512_castps_si512(value));
        _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(bits));
    }

    // The processor's own conversion to bf16 flushes subnormals, so this rounds in integers.
    #[inline(always)]
    unsafe fn round(value: __m512) -> __m512 {
        let bits = _mm512_castps_si512(value);
        let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
        let carried = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
        _mm512_castsi512_ps(_mm512_and_si512(carried, _mm512_set1_epi32(!0xffff)))
    }
}

impl Line for __m512 {
    #[inline(always)]
    unsafe fn stream(to: *mut u8, line: Self) {
        _mm512_stream_ps(to.cast(), line);
    }
}
