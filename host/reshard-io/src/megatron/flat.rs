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

/// One model chunk's parameters of one type, last first.
pub(crate) struct Buffer<'a> {
    /// Among those of its stage.
    pub chunk: usize,
    pub parameters: Vec<&'a Parameter>,
}

impl Buffer<'_> {
    pub fn dtype(&self) -> Dtype {
        self.parameters[0].dtype
    }
}

/// The buffers of those of the chunks' parameters that are `wanted`.
pub(crate) fn buffers(
    chunks: &[Vec<Parameter>],
    wanted: impl Fn(&Parameter) -> bool,
) -> Vec<Buffer<'_>> {
    let mut buffers: Vec<Buffer<'_>> = Vec::new();
    for (chunk, own) in chunks.iter().enumerate() {
        let first = buffers.len();
        let trained = own.iter().filter(|one| !is_buffer(&one.slot.name));
        for parameter in trained.filter(|one| wanted(one)) {
            match buffers[first..]
                .iter_mut()
                .find(|buffer| buffer.dtype() == parameter.dtype)
            {
                Some(buffer) => buffer.parameters.push(parameter),
                None => buffers.push(Buffer {
                    chunk,
                    parameters: vec![parameter],
                }),
            }
        }
    }
    buffers
        .iter_mut()
        .for_each(|buffer| buffer.parameters.reverse());
    buffers
}

/// What ends a bucket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buckets {
    /// Only the model's first chunk is cut by size.
    elements: Option<u64>,
    /// An embedding that two stages share has a bucket to itself, and so has a head that is its copy.
    shares_embedding: bool,
    is_tied: bool,
}

/// Where a buffer's parameters lie.
#[derive(Default)]
pub(crate) struct Packing {
    /// The bucket of each, and its start there.
    pub places: Vec<(usize, u64)>,
    /// Each bucket's elements, without the padding at its end.
    pub lengths: Vec<u64>,
}

impl Packing {
    /// Where each parameter starts once the buckets are joined, and where they end.
    pub fn joined(&self) -> (Vec<u64>, u64) {
        let mut firsts = vec![0u64];
        for length in &self.lengths {
            firsts.push(firsts[firsts.len() - 1].saturating_add(*length));
        }
        let starts = self
            .places
            .iter()
            .map(|&(bucket, start)| firsts[bucket].saturating_add(start));
        (starts.collect(), firsts[self.lengths.len()])
    }
}

/// The elements after which a job with `--overlap-grad-reduce` ends a bucket.
pub(crate) fn bucket_size(args: &Args) -> u64 {
    let replicas =
        ["data_parallel_size", "context_parallel_size"].map(|name| args.count(name).unwrap_or(1));
    let replicas = u64::from(replicas[0].saturating_mul(replicas[1]));
    let usual = (1_000_000 * replicas).max(40_000_000);
    args.get("ddp_bucket_size").count().unwrap_or(usual)
}

impl Buckets {
    pub fn of(args: &Args, stage: u32, stages: u32) -> Self {
        let is_cut = stage == 0
            && args.is_set("overlap_grad_reduce")
            && !args.is_set("overlap_param_gather_with_optimizer_step");
        Self {
            elements: is_cut.then(|| bucket_size(args)),
            shares_embedding: stages > 1
                && (args.is_tied() || args.count("mtp_num_layers").is_some()),
            is_tied: args.is_tied(),
        }
    }

    pub fn pack(&self, buffer: &Buffer<'_>) -> Packing {
        let limit = self.elements.filter(|_| buffer.chunk == 0);
        let mut packing = Packing::default();
        let mut used = 0u64;
        for parameter in &buffer.parameters {
            let name = parameter.slot.name.as_str();
            let is_alone =
                self.shares_embedding && (name == EMBEDDING || (name == HEAD && self.is_tied));
            used = used.checked_next_multiple_of(ALIGNMENT).unwrap_or(u64::MAX);
            if is_alone && used > 0 {
                packing.lengths.push(std::mem::take(&mut used));
            }
            packing.places.push((packing.lengths.len(), used));
            used = used.saturating_add(parameter.shape.elements());
            if is_alone || limit.is_some_and(|limit| used >= limit) {
                packing.lengths.push(std::mem::take(&mut used));
            }
        }
        if packing
            .places
            .last()
            .is_some_and(|&(bucket, _)| bucket == packing.lengths.len())
        {
            packing.lengths.push(used);
        }
        packing
    }
}

/// The bucket and start of each parameter, if they fill buckets of exactly these lengths.
pub(crate) fn fit(buffer: &Buffer<'_>, lengths: &[u64]) -> Option<Vec<(usize, u64)>> {
    let mut places = Vec::new();
    let mut bucket = 0;
    let mut used = 0u64;
    for parameter in &buffer.parameters {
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
