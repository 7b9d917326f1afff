//! One rank's training state: whole weights, and its rows of Adam's two moments.

use std::path::Path;

use anyhow::Result;
use bytemuck::{bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use shardwright_det_runtime::{Communicator, Partition};
use shardwright_reshard_io::math::Layout;
use shardwright_reshard_io::{Checkpoint, Dtype, RankShards};

use crate::gradients::{LEAVES, Mean, Method, run};
use crate::model::{self, Parameter};

const LEARNING_RATE: f32 = 0.01;
const BETAS: [f32; 2] = [0.9, 0.99];
const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];
/// Low enough that clipping acts on many steps.
const MAX_NORM: f64 = 0.5;

/// The optimizer's share of one parameter on this rank.
struct Shard {
    /// The same cut, for the collectives and for the checkpoint.
    counts: Partition<'static>,
    layout: Layout,
    moments: [Vec<f32>; 2],
}

pub struct Trainer<'g> {
    /// The data-parallel group.
    group: &'g mut Communicator,
    parameters: Vec<Parameter>,
    shards: Vec<Shard>,
    pub step: u64,
}

pub struct Report {
    pub loss: f32,
    pub was_clipped: bool,
}

impl<'g> Trainer<'g> {
    pub fn new(group: &'g mut Communicator) -> Result<Self> {
        let parameters = model::initial_parameters();
        let shard = |parameter: &Parameter| {
            let [rows, columns] = parameter.shape.map(|len| len as u64);
            let counts = Partition::rows(rows, columns, group.ranks())?;
            let moments = MOMENTS.map(|_| vec![0.0; counts.count(group.rank()) as usize]);
            Ok(Shard {
                counts,
                layout: Layout::rows(&[rows, columns], group.ranks())?,
                moments,
            })
        };
        let shards = parameters.iter().map(shard).collect::<Result<_>>()?;
        Ok(Self {
            group,
            parameters,
            shards,
            step: 0,
        })
    }

    pub fn train_step(&mut self, method: Method) -> Result<Report> {
        let group = &mut *self.group;
        let mut loss = Mean::new(method, group, 1)?;
        let means = self
            .parameters
            .iter()
            .map(|parameter| Mean::new(method, group, parameter.values.len()));
        let mut means = means.collect::<Result<Vec<_>>>()?;
        for leaf in Partition::even(LEAVES, group.ranks())?.range(group.rank()) {
            let (leaf_loss, gradients) =
                model::loss_and_gradients(&self.parameters, self.step, leaf)?;
            loss.push(&[leaf_loss])?;
            means
                .iter_mut()
                .zip(&gradients)
                .try_for_each(|(mean, gradient)| mean.push(gradient))?;
        }

        let (mut gradients, mut squares) = (Vec::new(), 0.0);
        for (mean, shard) in means.into_iter().zip(&self.shards) {
            let gradient = mean.scatter(group, shard.counts)?;
            squares += group.sum_of_squares(&gradient, shard.counts)?;
            gradients.push(gradient);
        }
        let scale = (MAX_NORM / squares.sqrt()).min(1.0) as f32;

        self.step += 1;
        for ((parameter, shard), gradient) in self
            .parameters
            .iter_mut()
            .zip(&mut self.shards)
            .zip(&gradients)
        {
            adam(
                &mut parameter.values[run(shard.counts, group.rank())],
                &mut shard.moments,
                gradient,
                scale,
                self.step,
            );
            group.all_gather(&mut parameter.values, shard.counts)?;
        }
        let (on_rank_0, mut mean_loss) = (Partition::even(1, group.ranks())?, [0.0]);
        let own = loss.scatter(group, on_rank_0)?;
        group.all_gather_into(&own, &mut mean_loss, on_rank_0)?;
        Ok(Report {
            loss: mean_loss[0],
            was_clipped: scale < 1.0,
        })
    }

    pub fn save(&self, folder: &Path) -> Result<()> {
        let rank = self.group.rank();
        let mut file = RankShards::new(rank, self.group.ranks())?;
        file.add("step", Dtype::U64, &[], bytes_of(&self.step))?;
        for (Parameter { name, values, .. }, shard) in self.parameters.iter().zip(&self.shards) {
            let own = shard.layout.shard(rank)?;
            file.add_shard(
                name,
                Dtype::F32,
                &own,
                cast_slice(&values[run(shard.counts, rank)]),
            )?;
            for (suffix, moment) in MOMENTS.iter().zip(&shard.moments) {
                file.add_shard(
                    &format!("{name}.{suffix}"),
                    Dtype::F32,
                    &own,
                    cast_slice(moment),
                )?;
            }
        }
        file.save(folder)?;
        Ok(())
    }

    /// Loads a checkpoint of any number of ranks.
    pub fn load(&mut self, folder: &Path) -> Result<()> {
        let checkpoint = Checkpoint::open(folder)?;
        checkpoint.load("step", Dtype::U64, bytes_of_mut(&mut self.step))?;
        for (Parameter { name, values, .. }, shard) in
            self.parameters.iter_mut().zip(&mut self.shards)
        {
            checkpoint.load(name, Dtype::F32, cast_slice_mut(values))?;
            let own = shard.layout.shard(self.group.rank())?;
            for (suffix, moment) in MOMENTS.iter().zip(&mut shard.moments) {
                checkpoint.load_shard(
                    &format!("{name}.{suffix}"),
                    Dtype::F32,
                    &own,
                    cast_slice_mut(moment),
                )?;
            }
        }
        Ok(())
    }
}

/// Element by element, so that where a shard starts changes nothing.
fn adam(
    weights: &mut [f32],
    [mean, square]: &mut [Vec<f32>; 2],
    gradient: &[f32],
    scale: f32,
    step: u64,
) {
    let [mean_bias, square_bias] = BETAS.map(|beta| 1.0 - beta.powi(step as i32));
    for (((weight, mean), square), gradient) in
        weights.iter_mut().zip(mean).zip(square).zip(gradient)
    {
        let gradient = gradient * scale;
        *mean = BETAS[0] * *mean + (1.0 - BETAS[0]) * gradient;
        *square = BETAS[1] * *square + (1.0 - BETAS[1]) * gradient * gradient;
        *weight -= LEARNING_RATE * (*mean / mean_bias) / ((*square / square_bias).sqrt() + 1e-8);
    }
}
