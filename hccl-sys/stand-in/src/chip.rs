//! What each chip's adder and batches can do.

use std::ffi::CStr;

use shardwright_det_pipeline::{DType, Op};

use crate::state::State;

#[derive(Clone, Copy, PartialEq)]
pub enum Chip {
    First910,
    Ascend310P,
    A2,
}

impl Chip {
    pub fn name(self) -> &'static CStr {
        match self {
            Self::First910 => c"Ascend910A",
            Self::Ascend310P => c"Ascend310P3",
            Self::A2 => c"Ascend910B3",
        }
    }

    pub fn can_combine(self, dtype: DType, op: Op) -> bool {
        match self {
            Self::First910 => op == Op::Sum && dtype == DType::F32,
            Self::Ascend310P => {
                op == Op::Sum && matches!(dtype, DType::F32 | DType::F16 | DType::I16)
            }
            Self::A2 => true,
        }
    }

    pub fn can_batch(self, dtype: DType) -> bool {
        match self {
            Self::First910 => dtype != DType::Bf16,
            Self::Ascend310P => false,
            Self::A2 => true,
        }
    }
}

impl State {
    pub fn chip(&self) -> Chip {
        if self.option("first generation") {
            Chip::First910
        } else if self.option("310P") {
            Chip::Ascend310P
        } else {
            Chip::A2
        }
    }

    pub fn saturates(&self) -> bool {
        self.chip() == Chip::First910 || self.option("saturation")
    }
}

/// Turns infinities into the largest finite values, and NaNs into zero.
pub fn saturate(dtype: DType, elements: &mut [u8]) {
    let infinity: u32 = match dtype {
        DType::F32 => 0x7f80_0000,
        DType::F16 => 0x7c00,
        DType::Bf16 => 0x7f80,
        _ => return,
    };
    let width = dtype.size() as usize;
    let sign = 1 << (8 * width - 1);
    for element in elements.chunks_exact_mut(width) {
        let bits = element
            .iter()
            .rev()
            .fold(0, |bits, &byte| bits << 8 | u32::from(byte));
        let kept = match (bits & !sign).cmp(&infinity) {
            std::cmp::Ordering::Less => bits,
            std::cmp::Ordering::Equal => bits - 1,
            std::cmp::Ordering::Greater => 0,
        };
        element.copy_from_slice(&kept.to_le_bytes()[..width]);
    }
}
