//! The inputs of each check, and the bits that their sum must have.

use shardwright_det_pipeline::arithmetic::{self, Bf16, F16};
use shardwright_det_pipeline::{DType, Reduction};

/// Inputs repeat after so many elements, which keeps the check of a large buffer quick. It is prime, so that
/// a chunk that lands in the wrong place shows.
const PERIOD: u64 = 1_000_003;

#[derive(Clone, Copy, PartialEq)]
pub enum Values {
    /// Of mixed size, so that the order of additions shows. Every 16th is subnormal on all ranks.
    Ordinary,
    /// So large that many sums are infinite.
    Overflowing,
    /// Ordinary, with some NaNs and infinities of both signs among them.
    WithNans,
}

impl Values {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ordinary => "ordinary",
            Self::Overflowing => "overflow",
            Self::WithNans => "NaNs",
        }
    }

    /// One period of a rank's input of so many `elements`.
    pub fn leaf(self, dtype: DType, rank: u32, elements: u64) -> Vec<u8> {
        let largest = if dtype == DType::F16 {
            65_504.0
        } else {
            3.38e38
        };
        let mut bytes = Vec::new();
        for index in 0..elements.min(PERIOD) {
            let mut x = (u64::from(rank) << 32 | index)
                .wrapping_add(1)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15);
            x = (x ^ x >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let value = match self {
                Self::Overflowing => (x >> 40) as f32 / (1 << 24) as f32 * largest,
                Self::WithNans if x >> 60 == 0 => {
                    [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][x as usize % 3]
                }
                _ => (x >> 32) as i32 as f32 / (1u64 << (28 + (x >> 8) % 8)) as f32,
            };
            let bits = match dtype {
                _ if index % 16 == 15 => (x >> 58) as u32,
                DType::F16 => F16::from_f32(value).0.into(),
                DType::Bf16 => Bf16::from_f32(value).0.into(),
                _ => value.to_bits(),
            };
            bytes.extend(&bits.to_le_bytes()[..dtype.size() as usize]);
        }
        bytes
    }
}

/// `period`, again and again, up to `size` bytes.
pub fn repeated(period: &[u8], size: usize) -> Vec<u8> {
    let mut bytes = period.repeat(size.div_ceil(period.len().max(1)));
    bytes.truncate(size);
    bytes
}

/// The canonical sum of `count` operands from `first` on.
pub fn tree(sum: Reduction, first: u32, count: u32, operand: &dyn Fn(u32) -> Vec<u8>) -> Vec<u8> {
    if count == 1 {
        return operand(first);
    }
    let half = count.next_power_of_two() / 2;
    let mut left = tree(sum, first, half, operand);
    arithmetic::combine(
        sum,
        &mut left,
        &tree(sum, first + half, count - half, operand),
    );
    left
}

/// How a result differs from the promised one, in elements.
#[derive(Clone, Copy, Default)]
pub struct Differences {
    pub wrong: u64,
    /// NaNs where NaNs belong, but with other bits than the host gives. No promise covers these.
    pub other_nans: u64,
}

pub fn compare(dtype: DType, found: &[u8], period: &[u8]) -> Differences {
    let is_nan = |bytes: &[u8]| match (dtype, bytes) {
        (DType::F16, &[low, high]) => F16(u16::from_le_bytes([low, high])).to_f32().is_nan(),
        (_, &[low, high]) => Bf16(u16::from_le_bytes([low, high])).to_f32().is_nan(),
        _ => bytes
            .try_into()
            .is_ok_and(|bytes| f32::from_le_bytes(bytes).is_nan()),
    };
    let width = dtype.size() as usize;
    let mut differences = Differences::default();
    for (found, promised) in found.chunks(width).zip(period.chunks(width).cycle()) {
        match found == promised {
            true => {}
            false if is_nan(found) && is_nan(promised) => differences.other_nans += 1,
            false => differences.wrong += 1,
        }
    }
    differences
}
