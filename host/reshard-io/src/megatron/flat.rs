//! The flat buffers of the distributed optimizer.
//!
//! A buffer has one model chunk's parameters of one type, last first, in buckets. Within a bucket
//! each starts at a multiple of 64 elements. The legacy form joins the buckets without their padding.

use shardwright_reshard_math::Dims;

use super::names::{EMBEDDING, HEAD, is_buffer};
use super::{Args, Slot};
use crate::Dtype;
use crate::pickle::Value;

const ALIGNMENT: u64 = 64;

/// A rank's tensor.
#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub slot: Slot,
    pub dtype: Dtype,
    pub shape: Dims,
}

impl Parameter {
    /// Whether it is in this one of Megatron's usual groups, which spare vectors the weight decay.
    pub fn is_in(&self, group: &Value) -> bool {
        !is_buffer(&self.slot.name) && (self.shape.len() > 1) == is_decayed(group)
    }
}

/// Whether a group of the optimizer has weight decay.
pub(crate) fn is_decayed(group: &Value) -> bool {
    let decay = group.get("weight_decay").number();
    group.get("wd_mult").number().or(decay) != Some(0.0)
}

/// The parameters of each buffer, in its order, among the chunks' that are `wanted`.
pub(crate) fn buffers(
    chunks: &[Vec<Parameter>],
    wanted: impl Fn(&Parameter) -> bool,
) -> Vec<Vec<&Parameter>> {
    let mut buffers: Vec<Vec<&Parameter>> = Vec::new();
    for chunk in chunks {
        let first = buffers.len();
        let trained = chunk.iter().filter(|one| !is_buffer(&one.slot.name));
        for parameter in trained.filter(|one| wanted(one)) {
            let mut own = buffers[first..].iter_mut();
            match own.find(|buffer| buffer[0].dtype == parameter.dtype) {
                Some(buffer) => buffer.push(parameter),
                None => buffers.push(vec![parameter]),
            }
        }
    }
    buffers.iter_mut().for_each(|buffer| buffer.reverse());
    buffers
}

/// What ends a bucket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buckets {
    elements: Option<u64>,
    /// An embedding that two stages share has a bucket to itself.
    shares_embedding: bool,
}

impl Buckets {
    pub fn of(args: &Args, stage: u32, stages: u32) -> Self {
        let replicas = u64::from(args.count("data_parallel_size").unwrap_or(1));
        let usual = (1_000_000 * replicas).max(40_000_000);
        let elements = args.get("ddp_bucket_size").count().unwrap_or(usual);
        Self {
            elements: Some(elements).filter(|_| stage == 0 && args.is_set("overlap_grad_reduce")),
            shares_embedding: stages > 1 && args.is_tied(),
        }
    }

    /// Where each parameter of a buffer starts once the buckets are joined, and where they end.
    pub fn joined(&self, buffer: &[&Parameter]) -> (Vec<u64>, u64) {
        let mut starts = Vec::new();
        let mut bucket = 0u64;
        let mut used = 0u64;
        for parameter in buffer {
            let is_alone =
                self.shares_embedding && [EMBEDDING, HEAD].contains(&parameter.slot.name.as_str());
            used = used.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
            starts.push(bucket.saturating_add(used));
            used = used.saturating_add(parameter.shape.elements());
            if is_alone || self.elements.is_some_and(|limit| used >= limit) {
                bucket = bucket.saturating_add(std::mem::take(&mut used));
            }
        }
        (starts, bucket.saturating_add(used))
    }
}

/// The bucket and start of each parameter, if they fill buckets of exactly these lengths.
pub(crate) fn fit(buffer: &[&Parameter], lengths: &[u64]) -> Option<Vec<(usize, u64)>> {
    let mut places = Vec::new();
    let mut bucket = 0;
    let mut used = 0u64;
    for parameter in buffer {
        used = used.checked_next_multiple_of(ALIGNMENT)?;
        if used >= *lengths.get(bucket)? {
            bucket += 1;
            used = 0;
        }
        places.push((bucket, used));
        used = used
            .checked_add(parameter.shape.elements())
            .filter(|&end| lengths.get(bucket).is_some_and(|&len| end <= len))?;
    }
    (bucket + 1 == lengths.len() && used == lengths[bucket]).then_some(places)
}
