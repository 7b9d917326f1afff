//! The portable definition of every operation on elements. Faster kernels must give its bits.
//!
//! The functions on bytes take elements in the host's byte order, at any alignment, and stop at
//! the end of the shorter buffer.

use crate::{DType, Op, Reduction};

/// One element type's arithmetic.
pub trait Scalar: Copy + sealed::Sealed {
    /// Its name in schedules.
    const DTYPE: DType;

    /// One step of a reduction; a mean adds. A NaN comes out as any NaN.
    #[must_use]
    fn combine(self, other: Self, op: Op) -> Self;

    /// The value itself, or for any NaN the positive quiet one with an empty payload.
    #[must_use]
    fn fix_nan(self) -> Self {
        self
    }
}

/// The bits of an IEEE 754 binary16 number.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct F16(pub u16);

/// The bits of a bfloat16 number.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Bf16(pub u16);

const SIGN: u32 = 0x8000_0000;
const F32_NAN: u32 = 0x7fc0_0000;

impl F16 {
    /// The same value, exactly.
    #[inline]
    pub fn to_f32(self) -> f32 {
        let magnitude = u32::from(self.0 & 0x7fff);
        let bits = match magnitude {
            0x7c00.. => 0x7f80_0000 | (magnitude << 13),
            0x0400.. => (magnitude << 13) + ((127 - 15) << 23),
            _ => (magnitude as f32 / (1 << 24) as f32).to_bits(),
        };
        f32::from_bits(bits | (u32::from(self.0) << 16 & SIGN))
    }

    /// The nearest value, ties to even.
    #[inline]
    pub fn from_f32(value: f32) -> Self {
        let magnitude = value.to_bits() & !SIGN;
        let bits = match magnitude {
            0x7f80_0001.. => return Self(0x7e00),
            0x4780_0000.. => 0x7c00,
            0x3880_0000.. => shift_to_nearest(magnitude - ((127 - 15) << 23), 13),
            // The last place of 0.5 is f16's smallest subnormal, so this addition does the rounding.
            _ => (value.abs() + 0.5).to_bits() - 0.5f32.to_bits(),
        };
        Self((bits | (value.to_bits() & SIGN) >> 16) as u16)
    }
}

impl Bf16 {
    /// The same value, exactly.
    #[inline]
    pub fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    /// The nearest value, ties to even.
    #[inline]
    pub fn from_f32(value: f32) -> Self {
        Self(shift_to_nearest(value.fix_nan().to_bits(), 16) as u16)
    }
}

#[inline]
fn shift_to_nearest(bits: u32, shift: u32) -> u32 {
    (bits + (1 << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift
}

/// `sum / divisor`, computed in f64, as an f32 that rounds to f16 or bf16 as the f64 would.
///
/// Rounding to nearest twice can land on the wrong side of a tie, so this rounds to odd.
#[inline]
pub fn quotient_for_narrowing(sum: f32, divisor: f64) -> f32 {
    let exact = f64::from(sum) / divisor;
    let nearest = exact as f32;
    let too_large = f64::from(nearest).abs() > exact.abs();
    let too_small = f64::from(nearest).abs() < exact.abs();
    f32::from_bits((nearest.to_bits() - u32::from(too_large)) | u32::from(too_large | too_small))
}

mod sealed {
    pub trait Sealed: Sized {
        fn read(bytes: &[u8]) -> Self;
        fn write(self, bytes: &mut [u8]);
    }
}
use sealed::Sealed;

macro_rules! stored_as_itself {
    ($type:ty) => {
        impl Sealed for $type {
            #[inline]
            fn read(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().unwrap_or_default())
            }
            #[inline]
            fn write(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
        }
    };
}

macro_rules! integers {
    ($($type:ty = $dtype:ident),*) => {$(
        stored_as_itself!($type);
        impl Scalar for $type {
            const DTYPE: DType = DType::$dtype;
            #[inline]
            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum | Op::Mean => self.wrapping_add(other),
                    Op::Min => self.min(other),
                    Op::Max => self.max(other),
                }
            }
        }
    )*};
}
integers!(i8 = I8, i16 = I16, i32 = I32, i64 = I64);
integers!(u8 = U8, u16 = U16, u32 = U32, u64 = U64);

macro_rules! floats {
    ($($type:ty = $dtype:ident, $nan:expr);*) => {$(
        stored_as_itself!($type);
        impl Scalar for $type {
            const DTYPE: DType = DType::$dtype;
            #[inline]
            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum | Op::Mean => self + other,
                    _ if self.is_nan() || other.is_nan() => Self::NAN,
                    _ if self.total_cmp(&other).is_lt() == (op == Op::Min) => self,
                    _ => other,
                }
            }
            #[inline]
            fn fix_nan(self) -> Self {
                // On bits, since an optimiser may treat one NaN as any other.
                let is_nan = self.abs().to_bits() > Self::INFINITY.to_bits();
                Self::from_bits(if is_nan { $nan } else { self.to_bits() })
            }
        }
    )*};
}
floats!(f32 = F32, F32_NAN; f64 = F64, 0x7ff8 << 48);

macro_rules! narrow_floats {
    ($($type:ident),*) => {$(
        impl Sealed for $type {
            #[inline]
            fn read(bytes: &[u8]) -> Self {
                Self(u16::read(bytes))
            }
            #[inline]
            fn write(self, bytes: &mut [u8]) {
                self.0.write(bytes);
            }
        }
        impl Scalar for $type {
            const DTYPE: DType = DType::$type;
            // f32 has over twice the digits, so adding there and rounding again is exact rounding.
            #[inline]
            fn combine(self, other: Self, op: Op) -> Self {
                Self::from_f32(self.to_f32().combine(other.to_f32(), op))
            }
            #[inline]
            fn fix_nan(self) -> Self {
                Self::from_f32(self.to_f32())
            }
        }
    )*};
}
narrow_floats!(F16, Bf16);

fn map<S: Scalar, T: Scalar>(target: &mut [u8], source: &[u8], f: impl Fn(T, S) -> T) {
    let targets = target.chunks_exact_mut(size_of::<T>());
    for (target, source) in targets.zip(source.chunks_exact(size_of::<S>())) {
        f(T::read(target), S::read(source)).write(target);
    }
}

macro_rules! with_scalar {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype {
            DType::F64 => $function::<f64> $arguments,
            DType::F32 => $function::<f32> $arguments,
            DType::F16 => $function::<F16> $arguments,
            DType::Bf16 => $function::<Bf16> $arguments,
            DType::I8 => $function::<i8> $arguments,
            DType::I16 => $function::<i16> $arguments,
            DType::I32 => $function::<i32> $arguments,
            DType::I64 => $function::<i64> $arguments,
            DType::U8 => $function::<u8> $arguments,
            DType::U16 => $function::<u16> $arguments,
            DType::U32 => $function::<u32> $arguments,
            DType::U64 => $function::<u64> $arguments,
        }
    };
}

/// `target = target ∘ source`, on two partial sums.
pub fn combine(reduction: Reduction, target: &mut [u8], source: &[u8]) {
    fn typed<T: Scalar>(op: Op, target: &mut [u8], source: &[u8]) {
        match op {
            Op::Sum | Op::Mean => map(target, source, |a: T, b| a.combine(b, Op::Sum)),
            _ => map(target, source, |a: T, b| a.combine(b, op)),
        }
    }
    with_scalar!(
        reduction.partial_dtype(),
        typed(reduction.op(), target, source)
    );
}

/// Turns a leaf into a partial sum: a widening where the two types differ, and else a copy.
pub fn convert(reduction: Reduction, target: &mut [u8], leaf: &[u8]) {
    match (reduction.dtype(), reduction.partial_dtype()) {
        (DType::F16, DType::F32) => map(target, leaf, |_, x: F16| x.to_f32()),
        (DType::Bf16, DType::F32) => map(target, leaf, |_, x: Bf16| x.to_f32()),
        _ => map(target, leaf, |_, byte: u8| byte),
    }
}

/// Combines a leaf into a partial sum, as [`convert`] and then [`combine`] would.
pub(crate) fn combine_leaf(reduction: Reduction, target: &mut [u8], leaf: &[u8]) {
    let op = reduction.op();
    match (reduction.dtype(), reduction.partial_dtype()) {
        (DType::F16, DType::F32) => map(target, leaf, |a: f32, x: F16| a.combine(x.to_f32(), op)),
        (DType::Bf16, DType::F32) => map(target, leaf, |a: f32, x: Bf16| a.combine(x.to_f32(), op)),
        _ => combine(reduction, target, leaf),
    }
}

/// Turns the partial sum of all `leaves` into the result: divides a mean, narrows a wide sum and
/// fixes NaNs.
pub fn finish(reduction: Reduction, leaves: u64, target: &mut [u8], sum: &[u8]) {
    fn fix_nans<T: Scalar>(target: &mut [u8], sum: &[u8]) {
        map(target, sum, |_, x: T| x.fix_nan());
    }
    let is_mean = reduction.op() == Op::Mean;
    let divisor = leaves as f64;
    let scaled = |x: f32| {
        if is_mean {
            quotient_for_narrowing(x, divisor)
        } else {
            x
        }
    };
    match (reduction.dtype(), reduction.partial_dtype()) {
        (DType::F16, DType::F32) => map(target, sum, |_, x| F16::from_f32(scaled(x))),
        (DType::Bf16, DType::F32) => map(target, sum, |_, x| Bf16::from_f32(scaled(x))),
        (DType::F16, _) => map(target, sum, |_, x: F16| F16::from_f32(scaled(x.to_f32()))),
        (DType::Bf16, _) => map(target, sum, |_, x: Bf16| Bf16::from_f32(scaled(x.to_f32()))),
        (DType::F32, _) if is_mean => {
            map(target, sum, |_, x: f32| {
                ((f64::from(x) / divisor) as f32).fix_nan()
            });
        }
        (DType::F64, _) if is_mean => map(target, sum, |_, x: f64| (x / divisor).fix_nan()),
        (dtype, _) => with_scalar!(dtype, fix_nans(target, sum)),
    }
}
