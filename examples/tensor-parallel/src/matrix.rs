//! Plain loops over f32, which stand for a runtime's own kernels.

use anyhow::{Result, bail};
use shardwright_det_runtime::{bf16, f16};
use shardwright_placement::Dtype;

/// A weight, row by row.
pub struct Matrix(pub Vec<f32>);

impl Matrix {
    pub fn from_bytes(dtype: Dtype, bytes: &[u8]) -> Result<Self> {
        fn read<const N: usize>(bytes: &[u8], value: impl Fn([u8; N]) -> f32) -> Matrix {
            Matrix(bytes.as_chunks().0.iter().copied().map(value).collect())
        }
        Ok(match dtype {
            Dtype::F32 => read(bytes, f32::from_le_bytes),
            Dtype::F16 => read(bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::Bf16 => read(bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            _ => bail!("weights of {dtype} are not supported"),
        })
    }

    pub fn times(&self, x: &[f32]) -> Vec<f32> {
        self.0.chunks(x.len()).map(|row| dot(row, x)).collect()
    }

    /// The RMS norm of `x`, scaled by this vector.
    pub fn norm(&self, x: &[f32], epsilon: f32) -> Vec<f32> {
        let scale = (dot(x, x) / x.len() as f32 + epsilon).sqrt().recip();
        x.iter().zip(&self.0).map(|(x, w)| x * scale * w).collect()
    }
}

/// Eight sums side by side, so that the compiler may use vectors.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| a * b);
    sums.into_iter().chain(rest).sum()
}

/// `sum += scale × x`.
pub fn add_scaled(sum: &mut [f32], scale: f32, x: &[f32]) {
    sum.iter_mut().zip(x).for_each(|(sum, x)| *sum += scale * x);
}

/// Turns each element of a head's first half with its partner in the second.
pub fn rotate(mut heads: Vec<f32>, rotation: &[(f32, f32)]) -> Vec<f32> {
    for head in heads.chunks_mut(2 * rotation.len()) {
        let (first, second) = head.split_at_mut(rotation.len());
        for ((a, b), (sin, cos)) in first.iter_mut().zip(second).zip(rotation) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
    heads
}

pub fn softmax(scores: &[f32]) -> Vec<f32> {
    let largest = scores.iter().copied().fold(f32::MIN, f32::max);
    let powers = scores.iter().map(|score| (score - largest).exp());
    let total: f32 = powers.clone().sum();
    powers.map(|power| power / total).collect()
}
