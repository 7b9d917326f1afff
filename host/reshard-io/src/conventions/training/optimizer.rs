//! Making the state of a Megatron optimizer whole, and checking it against the model.

use crate::Checkpoint;
use crate::error::{Error, Result};
use crate::megatron::{self, Args, halves};
use crate::optimizer::{MASTER, Optimizer};
use crate::state_dict::Tensor;
use crate::view::{View, Views};

/// Fails if a state has holes, as when a rank's file is lost.
pub(super) fn finish(
    source: &Checkpoint,
    args: &Args,
    optimizer: &mut Optimizer,
    weights: &Views,
) -> Result<()> {
    if args.is_set("reuse_fp32_param") {
        let problem = "its job had --reuse-fp32-param, under which MindSpeed packs the f32 weights in a way that is \
            not known";
        return Err(Error::invalid(source.path(), problem));
    }
    for (state, views) in &optimizer.states {
        for (name, view) in views {
            if let Err(error) = Tensor::whole(name, view.clone()) {
                let problem = format!("its optimizer lacks some of {state}: {error}");
                return Err(Error::incomplete(source.path(), problem));
            }
        }
    }
    halves::join(source, args, weights, optimizer)?;
    check_order(source, optimizer, weights)
}

/// Flat buffers name nothing, so a wrong guess at their order would go unnoticed. But they hold the
/// f32 weights too, which must be the model's own.
fn check_order(source: &Checkpoint, optimizer: &Optimizer, weights: &Views) -> Result<()> {
    let masters = optimizer.states.get(MASTER);
    for (name, master) in masters
        .filter(|_| optimizer.is_from_unnamed_buffers)
        .into_iter()
        .flatten()
    {
        let is_alike = |weight: &&View| weight.shape == master.shape && weight.shape.elements() > 0;
        if let Some(weight) = weights.get(name).filter(is_alike)
            && !has_the_ends_of(source, name, weight, master)?
        {
            let problem = format!(
                "its optimizer's flat buffers do not hold tensor {name:?} where Megatron's usual order has it"
            );
            return Err(Error::invalid(source.path(), problem));
        }
    }
    Ok(())
}

/// Whether the first and the last few elements of `weight` are those of `master`, rounded.
fn has_the_ends_of(source: &Checkpoint, name: &str, weight: &View, master: &View) -> Result<bool> {
    // bf16 keeps 8 bits, and f16 nothing below 2^-24.
    let differ = |(ours, theirs): (f64, f64)| (ours - theirs).abs() > theirs.abs() / 128.0 + 1e-7;
    for corner in megatron::corners(weight) {
        let numbers = |view: &View| source.numbers(name, &view.crop(&corner));
        if std::iter::zip(numbers(weight)?, numbers(master)?).any(differ) {
            return Ok(false);
        }
    }
    Ok(true)
}
