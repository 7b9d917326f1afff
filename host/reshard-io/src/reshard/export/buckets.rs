//! The distributed optimizer's flat buffers, as the legacy form joins them and as `dp_reshardable` keeps them.
//!
//! Megatron passes every other form of `torch_dist` through f32 buffers, from which Transformer Engine's Adam does not
//! take low halves. So the precision-aware optimizer resumes only from this one, at the degrees it was written for.

use std::collections::BTreeMap;

use shardwright_cost_model::Precision;

use super::job::MegatronJob;
use crate::Dtype;
use crate::error::{Error, Result};
use crate::megatron::flat::{self, Buckets, Buffer, Parameter};
use crate::megatron::names::MODULES;
use crate::megatron::{Holder, OPTIMIZER_PREFIX};
use crate::optimizer::Optimizer;
use crate::pickle::{Array, Value};
use crate::torch::type_name;
use crate::view::{self, View, Views};

/// From this `checkpoint_version` on, a buffer's key is text that names one type, and no longer a pair of types.
const TEXT_KEY_VERSION: f64 = 3.1;
/// Megatron pads each bucket to a multiple of this, and of its replicas.
const BUCKET_ALIGNMENT: u64 = 128;

/// What `dp_reshardable` adds to a checkpoint.
#[derive(Default)]
pub(super) struct Bucketed {
    pub vectors: Views,
    /// The model-parallel rank that would have saved each.
    pub ranks: BTreeMap<String, u32>,
    pub entries: Vec<(String, Value)>,
}

impl MegatronJob {
    fn has_text_keys(&self) -> bool {
        self.common.get("checkpoint_version").number() >= Some(TEXT_KEY_VERSION)
    }

    /// The names of the types of a buffer's parameters and gradients.
    fn buffer_types(&self, buffer: &Buffer<'_>) -> [&'static str; 2] {
        let gradients = if self.setup.f32_gradients {
            Dtype::F32
        } else {
            buffer.dtype()
        };
        [buffer.dtype(), gradients].map(|dtype| type_name(dtype).unwrap_or_default())
    }

    /// A buffer's key in the older and in the newer spelling.
    fn buffer_keys(&self, buffer: &Buffer<'_>) -> [Value; 2] {
        let types = self.buffer_types(buffer);
        let pair = Value::tuple(types.map(|name| Value::global("torch", name)));
        [pair, format!("param_torch:{}", types[0]).as_str().into()]
    }

    /// The type that the job gives a parameter, whatever it is stored in.
    pub fn parameter_type(&self) -> Dtype {
        match self.setup.precision {
            None => Dtype::F32,
            Some(Precision::Fp16) => Dtype::F16,
            Some(_) => Dtype::Bf16,
        }
    }

    /// The legacy form's own file for the optimizer. `is_first` says, for each optimizer, whether the rank is the first
    /// of those that share its buffers.
    pub fn flat_buffers(
        &self,
        optimizer: &Optimizer,
        chunks: &[Vec<Parameter>],
        stage: u32,
        is_first: [bool; 2],
    ) -> Result<Value, String> {
        let buckets = Buckets::of(&self.args, stage, self.grid.pp);
        self.chain(|number, wanted| {
            if !is_first[number] {
                return Ok(Value::None);
            }
            let mut saved = vec![(Value::from("buckets_coalesced"), true.into())];
            for (index, buffer) in (0u64..).zip(flat::buffers(chunks, wanted)) {
                let (starts, len) = buckets.pack(&buffer).joined();
                let mut vectors = Value::dict([("numel_unpadded", len.into())]);
                for (state, views) in &optimizer.states {
                    let (mut parts, mut end) = (Vec::new(), 0);
                    for (parameter, &start) in buffer.parameters.iter().zip(&starts) {
                        parts.push(View::constant(Dtype::F32, view::shape(&[start - end])?, 0));
                        parts.append(&mut parameter.slot.take(views)?.parts);
                        end = start + parameter.shape.elements();
                    }
                    let vector = Array {
                        dtype: Dtype::F32,
                        shape: view::shape(&[len])?,
                        parts,
                        is_complex: false,
                        sharing: Default::default(),
                    };
                    vectors.set(self.state_name(optimizer, state).unwrap_or(state), vector);
                }
                // No release reads another's spelling here. Both keys lead to the same stored vectors.
                let [pair, text] = self.buffer_keys(&buffer);
                let keys = match (self.is_own_release, self.has_text_keys()) {
                    _ if self.setup.is_mindspeed => vec![pair],
                    (true, false) => vec![pair],
                    (true, true) => vec![text],
                    (false, _) => vec![pair, text],
                };
                saved.push((
                    index.into(),
                    Value::dict(keys.into_iter().map(|key| (key, vectors.clone()))),
                ));
            }
            Ok(Value::dict(saved))
        })
    }

    /// The state of every rank's optimizers in the form `dp_reshardable`.
    pub fn bucketed(&self, optimizer: &Optimizer) -> Result<Bucketed> {
        let grid = self.grid;
        let mut found = Bucketed::default();
        for number in 0..self.optimizers() {
            let [width, owners] = if number == 1 {
                [grid.etp, grid.ep]
            } else {
                [grid.tp, 1]
            };
            for rank in 0..width * owners * grid.pp {
                let holder = Holder {
                    tp: rank % width % grid.tp,
                    etp: rank % width % grid.etp,
                    owner: rank / width % owners,
                };
                self.add_rank(
                    optimizer,
                    number,
                    rank,
                    (rank / width / owners, holder),
                    &mut found,
                )?;
            }
        }
        Ok(found)
    }

    /// `rank` is the model-parallel one, as optimizer `number` counts them.
    fn add_rank(
        &self,
        optimizer: &Optimizer,
        number: usize,
        rank: u32,
        (stage, holder): (u32, Holder),
        found: &mut Bucketed,
    ) -> Result<()> {
        let of_chunk = |chunk| {
            self.parameters(holder, chunk, &MODULES)
                .map_err(Error::options)
        };
        let chunks = self
            .dealt
            .chunks_of(stage)
            .map(of_chunk)
            .collect::<Result<Vec<_>>>()?;
        let is_chained = self.optimizers() == 2;
        let buffers = flat::buffers(&chunks, |one| {
            !is_chained || one.slot.is_expert == (number == 1)
        });
        let chain = if is_chained {
            format!("chained_{number}.")
        } else {
            String::new()
        };
        let start = format!("{chain}{OPTIMIZER_PREFIX}{rank}");
        let (mut unpadded, mut padded) = (Vec::new(), Vec::new());
        for (index, buffer) in buffers.iter().enumerate() {
            let packing = Buckets::of(&self.args, stage, self.grid.pp).pack(buffer);
            let key = self.buffer_keys(buffer)[usize::from(self.has_text_keys())].clone();
            let [parameters, gradients] = self.buffer_types(buffer);
            let types = key.text().map_or(
                format!("(torch.{parameters}, torch.{gradients})"),
                str::to_owned,
            );
            let placed = Vec::from_iter(
                buffer
                    .parameters
                    .iter()
                    .copied()
                    .zip(packing.places.iter().copied()),
            );
            for members in placed.chunk_by(|a, b| a.1.0 == b.1.0) {
                let bucket = members[0].1.0;
                for (state, views) in &optimizer.states {
                    let state = self.state_name(optimizer, state).unwrap_or(state);
                    let name = format!(
                        "{start}.gbuf_idx_{index}.dtype_{types}.bucket_idx_{bucket}.{state}"
                    );
                    let members = members
                        .iter()
                        .map(|&(parameter, (_, first))| (parameter, first));
                    let vector = self.vector(&name, members, packing.lengths[bucket], views)?;
                    found.vectors.insert(name.clone(), vector);
                    found.ranks.insert(name, rank);
                }
            }
            let lengths = |multiple| {
                let lengths = packing
                    .lengths
                    .iter()
                    .map(|len| len.next_multiple_of(multiple).into());
                Value::dict([(key.clone(), Value::list(lengths))])
            };
            unpadded.push(lengths(1));
            padded.push(lengths(BUCKET_ALIGNMENT));
        }
        let groups = Value::dict([("param_groups", Value::list(self.groups(optimizer, number)))]);
        for (key, value) in [
            ("optimizer", groups),
            ("per_bucket_numel", Value::list(padded)),
            ("per_bucket_numel_unpadded", Value::list(unpadded)),
        ] {
            found
                .entries
                .push((format!("{start}.{key}/shard_0_1"), value));
        }
        Ok(())
    }

    /// One state of one bucket. `members` are its parameters with their first elements.
    fn vector<'a>(
        &self,
        name: &str,
        members: impl Iterator<Item = (&'a Parameter, u64)>,
        len: u64,
        state: &Views,
    ) -> Result<View> {
        let fault = |problem| Error::tensor(name, problem);
        let copy = |inputs: &[Vec<u8>], out: &mut [u8]| out.copy_from_slice(&inputs[0]);
        let (mut parts, mut end) = (Vec::new(), 0);
        for (parameter, first) in members {
            let own = parameter.slot.take(state).map_err(fault)?;
            parts.push(View::constant(
                own.dtype,
                view::shape(&[first - end]).map_err(fault)?,
                0,
            ));
            for part in own.parts {
                let elements = part.shape.elements();
                let array = self
                    .checkpoint
                    .computed(name, vec![part], own.dtype, copy)?;
                parts.push(array.reshaped(&[elements]).map_err(fault)?);
            }
            end = first + parameter.shape.elements();
        }
        View::concat(&parts)
            .and_then(|vector| vector.with_rows(len))
            .map_err(fault)
    }
}
