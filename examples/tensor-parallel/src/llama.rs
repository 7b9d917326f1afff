//! One rank's decoder. It computes each block a piece at a time, and a piece is the same work at any degree.

use std::collections::HashMap;

use anyhow::{Context, Ok, Result};
use shardwright_det_runtime::{Communicator, Op}; // parallel
use shardwright_placement::{Block, Cuts, Share}; // parallel
use shardwright_reshard_io::Checkpoint;

use crate::compare::{Decoded, Request};
use crate::matrix::{Matrix, add_scaled, dot, rotate, softmax};
use crate::settings::Settings;

const EMBEDDING: &str = "model.embed_tokens";

pub fn decode(request: &Request, settings: &Settings, mut world: Communicator) -> Result<Decoded> {
    let checkpoint = Checkpoint::open(&request.model)?;
    let embedding = checkpoint.tensor(&format!("{EMBEDDING}.weight"));
    let dtype = embedding.context("there is no embedding")?.dtype();
    let config = &settings.config;
    let share = Share::new(config, dtype, Cuts::default(), world.rank(), world.ranks())?; // parallel
    let mut model = Llama {
        settings,
        weights: HashMap::new(),
        cache: HashMap::new(),
    };
    let shards = share.shards(); // parallel
    for (tensor, piece, shard) in shards {
        let mut bytes = vec![0; tensor.of_shard(&shard)?.bytes() as usize]; // parallel
        checkpoint.load_shard(tensor.name(), dtype, &shard, &mut bytes)?; // parallel
        let key = (tensor.name().to_owned(), piece);
        model
            .weights
            .insert(key, Matrix::from_bytes(dtype, &bytes)?);
    }

    request.run(|token, position| {
        let mut x = vec![0.0; settings.hidden];
        let tokens_of = |piece| share.columns(Block::Vocabulary, piece); // parallel
        let row_in = |piece| (token as u64).checked_sub(tokens_of(piece).start); // parallel
        let embed = |piece| Ok(model.embed(piece, row_in(piece))); // parallel
        world.all_reduce_with(share.leaves(Block::Vocabulary), &mut x, Op::Sum, embed)?; // parallel

        let rotation = settings.rotation(position);
        let mut y = x.clone();
        for layer in (0..settings.layers).map(|layer| format!("model.layers.{layer}")) {
            let input = model.norm(&format!("{layer}.input_layernorm"), &x);
            let attend = |piece| Ok(model.attend(&layer, piece, &input, &rotation));
            world.all_reduce_with(share.leaves(Block::Attention), &mut y, Op::Sum, attend)?; // parallel
            add_scaled(&mut x, 1.0, &y);

            let input = model.norm(&format!("{layer}.post_attention_layernorm"), &x);
            let mlp = |piece| Ok(model.mlp(&layer, piece, &input));
            world.all_reduce_with(share.leaves(Block::Mlp), &mut y, Op::Sum, mlp)?; // parallel
            add_scaled(&mut x, 1.0, &y);
        }

        let input = model.norm("model.norm", &x);
        let project = |piece| {
            model
                .weight(settings.output_layer, Some(piece))
                .times(&input)
        };
        let own = Vec::from_iter(share.pieces(Block::Vocabulary).flat_map(project)); // parallel
        let mut logits = vec![0.0; settings.vocabulary];
        world.all_gather_into(&own, &mut logits, share.counts(Block::Vocabulary))?; // parallel
        Ok(logits)
    })
}

struct Llama<'s> {
    settings: &'s Settings,
    /// By the tensor's name and the piece, unless it is whole.
    weights: HashMap<(String, Option<u32>), Matrix>,
    /// The keys and the values so far, by layer and key-value head.
    cache: HashMap<(String, u32), [Vec<f32>; 2]>,
}

impl Llama<'_> {
    fn weight(&self, module: &str, piece: Option<u32>) -> &Matrix {
        &self.weights[&(format!("{module}.weight"), piece)]
    }

    fn norm(&self, module: &str, x: &[f32]) -> Vec<f32> {
        self.weight(module, None).norm(x, self.settings.epsilon)
    }

    /// A row of a piece of the embedding. A piece without it gives −0, the one number that changes no sum.
    fn embed(&self, piece: u32, row: Option<u64>) -> Vec<f32> {
        let width = self.settings.hidden;
        let mut rows = self.weight(EMBEDDING, Some(piece)).0.chunks(width);
        let found = row.and_then(|row| rows.nth(row as usize));
        found.map_or(vec![-0.0; width], Vec::from) // parallel
    }

    /// What one key-value head and its queries add to the residual stream.
    fn attend(&mut self, layer: &str, piece: u32, x: &[f32], rotation: &[(f32, f32)]) -> Vec<f32> {
        let module = |name| format!("{layer}.self_attn.{name}_proj");
        let project = |name| self.weight(&module(name), Some(piece)).times(x);
        let queries = rotate(project("q"), rotation);
        let key = rotate(project("k"), rotation);
        let value = project("v");
        let [keys, values] = self.cache.entry((layer.into(), piece)).or_default();
        keys.extend(key);
        values.extend(value);

        let width = self.settings.head_dim;
        let mut mixed = vec![0.0; queries.len()];
        for (query, mixed) in queries.chunks(width).zip(mixed.chunks_mut(width)) {
            let score = |key| dot(query, key) / (width as f32).sqrt();
            let weights = softmax(&Vec::from_iter(keys.chunks(width).map(score)));
            for (weight, value) in weights.into_iter().zip(values.chunks(width)) {
                add_scaled(mixed, weight, value);
            }
        }
        self.weight(&module("o"), Some(piece)).times(&mixed)
    }

    /// What one slice of the MLP adds to the residual stream.
    fn mlp(&self, layer: &str, piece: u32, x: &[f32]) -> Vec<f32> {
        let weight = |name| self.weight(&format!("{layer}.mlp.{name}_proj"), Some(piece));
        let pairs = weight("gate")
            .times(x)
            .into_iter()
            .zip(weight("up").times(x));
        let gated = pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up);
        weight("down").times(&Vec::from_iter(gated))
    }
}
