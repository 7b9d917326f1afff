//! The f32 weights of the precision-aware optimizer, which keeps only what the model's bf16 ones lack.
//!
//! An f32's bits are the bf16's shifted up, plus a signed 16-bit remainder. So the bf16 is rounded with ties away
//! from zero, where PyTorch rounds them to even.

use super::Args;
use super::names::is_buffer;
use crate::error::{Error, Result};
use crate::optimizer::{MASTER, Optimizer};
use crate::view::{View, Views};
use crate::{Checkpoint, Dtype};

fn join_with(inputs: &[Vec<u8>], out: &mut [u8], remainders: impl Iterator<Item = i16>) {
    let weights = inputs[0]
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u16::from_le_bytes);
    for (out, (high, low)) in out
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(weights.zip(remainders))
    {
        *out = (u32::from(high) << 16)
            .wrapping_add_signed(low.into())
            .to_le_bytes();
    }
}

fn join_integers(inputs: &[Vec<u8>], out: &mut [u8]) {
    join_with(
        inputs,
        out,
        inputs[1]
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(i16::from_le_bytes),
    );
}

/// Megatron's other forms pass the remainders through f32 buffers, as numbers.
fn join_numbers(inputs: &[Vec<u8>], out: &mut [u8]) {
    join_with(
        inputs,
        out,
        inputs[1]
            .as_chunks()
            .0
            .iter()
            .map(|bytes| f32::from_le_bytes(*bytes) as i16),
    );
}

fn split_with(inputs: &[Vec<u8>], out: &mut [u8], half: impl Fn(u32) -> u32) {
    for (out, bytes) in out
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(inputs[0].as_chunks().0)
    {
        *out = (half(u32::from_le_bytes(*bytes)) as u16).to_le_bytes();
    }
}

/// Whether f32 tensors hold remainders. The arguments alone do not say, as that also depends on the libraries.
fn are_remainders(source: &Checkpoint, masters: &Views) -> Result<bool> {
    for (name, master) in masters
        .iter()
        .filter(|(_, master)| master.shape.elements() > 0)
    {
        for corner in super::corners(master) {
            let numbers = source.numbers(name, &master.crop(&corner))?;
            if numbers
                .iter()
                .any(|&number| f64::from(number as i16) != number)
            {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Makes the optimizer's f32 weights whole, if it has only their low halves.
pub(crate) fn join(
    source: &Checkpoint,
    args: &Args,
    weights: &Views,
    optimizer: &mut Optimizer,
) -> Result<()> {
    let Some(masters) = optimizer.states.get_mut(MASTER) else {
        return Ok(());
    };
    let has_integers = masters.values().any(|master| master.dtype == Dtype::I16);
    let has_numbers = !has_integers
        && args.is_set("use_precision_aware_optimizer")
        && are_remainders(source, masters)?;
    for (name, master) in masters.iter_mut() {
        let weight = weights
            .get(name)
            .filter(|weight| weight.dtype == Dtype::Bf16);
        let rule = match (master.dtype, weight) {
            (Dtype::I16, None) => {
                return Err(Error::tensor(
                    name,
                    "its optimizer has low halves, and it is not bf16",
                ));
            }
            (Dtype::I16, Some(_)) => join_integers,
            (Dtype::F32, Some(_)) if has_numbers => join_numbers,
            _ => continue,
        };
        let inputs = weight.into_iter().chain([&*master]).cloned().collect();
        *master = source.computed(name, inputs, Dtype::F32, rule)?;
        optimizer.had_low_halves = true;
    }
    Ok(())
}

/// Deals the bits of the optimizer's f32 weights to the model and to the optimizer.
pub(crate) fn split(
    source: &Checkpoint,
    weights: &mut Views,
    optimizer: &mut Optimizer,
) -> Result<()> {
    let high = |inputs: &[Vec<u8>], out: &mut [u8]| {
        split_with(inputs, out, |bits| bits.wrapping_add(0x8000) >> 16)
    };
    let low = |inputs: &[Vec<u8>], out: &mut [u8]| split_with(inputs, out, |bits| bits);
    let masters = optimizer.states.get_mut(MASTER).into_iter().flatten();
    for (name, master) in masters.filter(|(name, _)| !is_buffer(name)) {
        let whole: Vec<View> = vec![master.clone()];
        weights.insert(
            name.clone(),
            source.computed(name, whole.clone(), Dtype::Bf16, high)?,
        );
        *master = source.computed(name, whole, Dtype::I16, low)?;
    }
    Ok(())
}
