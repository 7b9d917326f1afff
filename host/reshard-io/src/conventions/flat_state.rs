//! Giving the flat buffers of a `torch_dist` optimizer back to their parameters.
//!
//! Nothing names what is in the buffers, so each rank's parameters are worked out from the model.
//! Megatron has many ways to deal out layers; the lengths of a chunk's buffers tell how many it has.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::megatron::flat::{self, Parameter};
use crate::megatron::names::{self, EMBEDDING, HEAD, MODULES};
use crate::megatron::{Args, Dialect, Grid, Holder, Position};
use crate::optimizer::Optimizer;
use crate::pickle::Array;
use crate::view::{View, Views};

/// Where experts lie apart, Megatron chains a second optimizer for them.
const DENSE_OPTIMIZER: u32 = 0;
const EXPERT_OPTIMIZER: u32 = 1;
const MOST_CHUNKS: u32 = 1 << 16;

/// The states of one buffer, by the number of their bucket.
type Buckets = BTreeMap<u32, Views>;
/// The buffers of each optimizer and model-parallel rank, by their number and their types.
pub(super) type Flat = BTreeMap<(u32, u32), BTreeMap<(u32, String), Buckets>>;

/// Adds the states in `flat` to `optimizer`, under the names of the tensors of `whole`.
pub(super) fn unpack(
    optimizer: &mut Optimizer,
    flat: &Flat,
    mut whole: Views,
    args: &Args,
) -> Result<(), String> {
    let grid = Grid::of(args);
    // A last stage keeps its own copy of a tied embedding.
    if grid.pp > 1
        && !whole.contains_key(HEAD)
        && let Some(embedding) = whole.get(EMBEDDING)
    {
        whole.insert(HEAD.into(), embedding.clone());
    }
    let vpp = args.count("virtual_pipeline_model_parallel_size");
    let chunks = grid.pp.checked_mul(vpp.unwrap_or(1));
    let chunks = chunks.filter(|&chunks| chunks <= MOST_CHUNKS);
    let run = Run {
        flat,
        whole: &whole,
        grid,
        dialect: Dialect::of(args),
        chunks: chunks.ok_or("its args have too many stages")?,
        is_chained: flat.keys().any(|(number, _)| *number == EXPERT_OPTIMIZER),
    };
    let layers = run.layers_of_chunks()?;
    flat.keys()
        .try_for_each(|&(number, rank)| run.unpack_rank(optimizer, number, rank, &layers))
}

/// The job that saved the buffers.
struct Run<'a> {
    flat: &'a Flat,
    whole: &'a Views,
    grid: Grid,
    dialect: Dialect,
    /// `pp × vpp`.
    chunks: u32,
    is_chained: bool,
}

fn lengths(buckets: &Buckets) -> Vec<u64> {
    let length = |states: &Views| states.values().next().map_or(0, View::rows);
    buckets.values().map(length).collect()
}

impl Run<'_> {
    /// What `holder` has of `chunk`, if that is made of `layers`.
    fn parameters(
        &self,
        holder: Holder,
        chunk: u32,
        layers: Range<u32>,
    ) -> Result<Vec<Parameter>, String> {
        let position = Position {
            grid: self.grid,
            holder,
            dialect: self.dialect,
            experts: names::count_experts(self.whole),
        };
        let layers = layers.map(|layer| (layer, layer));
        let (chunk, chunks) = (chunk as usize, self.chunks as usize);
        let mut parameters = Vec::new();
        for slot in position.chunk(self.whole, chunk, chunks, layers, &MODULES)? {
            let Array { dtype, shape, .. } = slot.take(self.whole)?;
            parameters.push(Parameter { slot, dtype, shape });
        }
        Ok(parameters)
    }

    fn is_in_optimizer(&self, parameter: &Parameter, number: u32) -> bool {
        !self.is_chained || parameter.slot.is_expert == (number == EXPERT_OPTIMIZER)
    }

    fn stored_buffers(&self, number: u32, rank: u32) -> Vec<&Buckets> {
        let buffers = self.flat.get(&(number, rank));
        buffers.into_iter().flat_map(BTreeMap::values).collect()
    }

    fn layers_of_chunks(&self) -> Result<Vec<Range<u32>>, String> {
        let mut dealt: Vec<Range<u32>> = Vec::new();
        // How many of each stage's buffers its earlier chunks have filled.
        let mut filled = vec![0; self.grid.pp as usize];
        for chunk in 0..self.chunks {
            let stage = chunk % self.grid.pp;
            let stored = self.stored_buffers(DENSE_OPTIMIZER, stage.saturating_mul(self.grid.tp));
            let unfilled = stored.get(filled[stage as usize]..).unwrap_or_default();
            let first = dealt.last().map_or(0, |last| last.end);
            let (layers, buffers) =
                self.shortest_run(chunk, first, unfilled)?.ok_or_else(|| {
                    format!("no run of layers fills the flat buffers of stage {stage}")
                })?;
            filled[stage as usize] += buffers;
            dealt.push(layers);
        }
        Ok(dealt)
    }

    /// The fewest layers from `first` on that fill the next of the `stored` buffers, and how many they fill.
    fn shortest_run(
        &self,
        chunk: u32,
        first: u32,
        stored: &[&Buckets],
    ) -> Result<Option<(Range<u32>, usize)>, String> {
        for end in first..=names::count_layers(self.whole) {
            let parameters = [self.parameters(Holder::default(), chunk, first..end)?];
            let buffers = flat::buffers(&parameters, |parameter| {
                self.is_in_optimizer(parameter, DENSE_OPTIMIZER)
            });
            let mut pairs = buffers.iter().zip(stored);
            if (1..=stored.len()).contains(&buffers.len())
                && pairs.all(|(own, stored)| flat::fit(own, &lengths(stored)).is_some())
            {
                return Ok(Some((first..end, buffers.len())));
            }
        }
        Ok(None)
    }

    /// The stage and the place in it of a model-parallel rank, as optimizer `number` counts them.
    fn locate(&self, number: u32, rank: u32) -> (u32, Holder) {
        let grid = self.grid;
        let (width, owners) = match number {
            EXPERT_OPTIMIZER => (grid.etp, grid.owners()),
            _ => (grid.tp, 1),
        };
        let holder = Holder {
            tp: rank % width % grid.tp,
            etp: rank % width % grid.etp,
            owner: rank / width % owners,
        };
        (rank / width / owners, holder)
    }

    fn unpack_rank(
        &self,
        optimizer: &mut Optimizer,
        number: u32,
        rank: u32,
        layers: &[Range<u32>],
    ) -> Result<(), String> {
        let (stage, holder) = self.locate(number, rank);
        let chunks = (stage..self.chunks)
            .step_by(self.grid.pp as usize)
            .map(|chunk| self.parameters(holder, chunk, layers[chunk as usize].clone()))
            .collect::<Result<Vec<_>, _>>()?;
        let buffers = flat::buffers(&chunks, |parameter| self.is_in_optimizer(parameter, number));
        let stored = self.stored_buffers(number, rank);
        let misfit =
            || format!("the flat buffers of model-parallel rank {rank} do not fit its parameters");
        if buffers.len() != stored.len() {
            return Err(misfit());
        }
        for (buffer, buckets) in buffers.iter().zip(stored) {
            let places = flat::fit(buffer, &lengths(buckets)).ok_or_else(misfit)?;
            let buckets = Vec::from_iter(buckets.values());
            for (parameter, (bucket, start)) in buffer.parameters.iter().zip(places) {
                let elements = start..start + parameter.shape.elements();
                for (state, vector) in buckets[bucket] {
                    optimizer.add_local(state, parameter, &vector.slice(0, elements.clone())?)?;
                }
            }
        }
        Ok(())
    }
}
