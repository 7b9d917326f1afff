//! `examples/tensor-parallel` with candle's tensors in place of plain loops, from files that are mapped into memory.
//! It lives here so that candle stays out of the workspace.
//!
//! ```console
//! $ cargo run --release --manifest-path examples/elastic-training/Cargo.toml --bin tensor-parallel -- SmolLM2-135M
//! ```

#[path = "../../../tensor-parallel/src/compare.rs"]
mod compare;
#[path = "../../../tensor-parallel/src/settings.rs"]
mod settings;

use std::collections::HashMap;

use anyhow::{Ok, Result, bail, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device::Cpu, Tensor};
use candle_nn::{ops, rotary_emb};
use shardwright_det_runtime::{Communicator, Op}; // parallel
use shardwright_placement::{Block, Cuts, Dtype, Share, byte_runs}; // parallel

use compare::{Decoded, Request};
use settings::Settings;

const EMBEDDING: &str = "model.embed_tokens";

/// By the tensor's name and the piece, unless it is whole.
type Weights = HashMap<(String, Option<u32>), Tensor>;

fn main() -> Result<()> {
    compare::degrees(decode)
}

fn decode(request: &Request, settings: &Settings, mut world: Communicator) -> Result<Decoded> {
    let mut paths = Vec::new();
    for entry in request.model.read_dir()? {
        paths.push(entry?.path());
    }
    paths.retain(|path| path.extension().is_some_and(|end| end == "safetensors"));
    // SAFETY: nothing writes to a model's files while it runs.
    let files = unsafe { MmapedSafetensors::multi(&paths) }?;
    let stored = DType::try_from(files.get(&format!("{EMBEDDING}.weight"))?.dtype())?;
    let dtype = match stored {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::Bf16,
        _ => bail!("weights of {stored:?} are not supported"),
    };
    let config = &settings.config;
    let share = Share::new(config, dtype, Cuts::default(), world.rank(), world.ranks())?; // parallel
    let mut model = Llama {
        settings,
        weights: HashMap::new(),
        cache: HashMap::new(),
    };
    let shards = share.shards(); // parallel
    for (tensor, piece, shard) in shards {
        let (name, view) = (tensor.name(), files.get(tensor.name())?);
        let sizes = |dims: &[u64]| Vec::from_iter(dims.iter().map(|&len| len as usize));
        let fits =
            view.shape() == sizes(tensor.shape()) && DType::try_from(view.dtype())? == stored;
        ensure!(fits, "{name} is not as the config says");
        let runs = byte_runs(tensor, &shard)?; // parallel
        let parts = runs.map(|run| &view.data()[run.source as usize..][..run.len as usize]); // parallel
        let bytes = Vec::from_iter(parts).concat();
        let weight = Tensor::from_raw_buffer(&bytes, stored, &sizes(shard.shape()), &Cpu)?;
        model
            .weights
            .insert((name.to_owned(), piece), weight.to_dtype(DType::F32)?);
    }

    request.run(|token, position| {
        let mut y = vec![0.0; settings.hidden];
        let row = |values: &[f32]| Tensor::from_slice(values, (1, values.len()), &Cpu);
        let tokens_of = |piece| share.columns(Block::Vocabulary, piece); // parallel
        let row_in = |piece| (token as u64).checked_sub(tokens_of(piece).start); // parallel
        let embed = |piece| model.embed(piece, row_in(piece)); // parallel
        world.all_reduce_with(share.leaves(Block::Vocabulary), &mut y, Op::Sum, embed)?; // parallel
        let mut x = row(&y)?;

        let (sin, cos): (Vec<_>, Vec<_>) = settings.rotation(position).into_iter().unzip();
        let rotation = [row(&cos)?, row(&sin)?];
        for layer in (0..settings.layers).map(|layer| format!("model.layers.{layer}")) {
            let input = model.norm(&format!("{layer}.input_layernorm"), &x)?;
            let attend = |piece| model.attend(&layer, piece, &input, &rotation);
            world.all_reduce_with(share.leaves(Block::Attention), &mut y, Op::Sum, attend)?; // parallel
            x = (x + row(&y)?)?;

            let input = model.norm(&format!("{layer}.post_attention_layernorm"), &x)?;
            let mlp = |piece| model.mlp(&layer, piece, &input);
            world.all_reduce_with(share.leaves(Block::Mlp), &mut y, Op::Sum, mlp)?; // parallel
            x = (x + row(&y)?)?;
        }

        let input = model.norm("model.norm", &x)?;
        let project = |piece| values(model.linear(settings.output_layer, piece, &input)?);
        let own: Result<Vec<_>> = share.pieces(Block::Vocabulary).map(project).collect(); // parallel
        let mut logits = vec![0.0; settings.vocabulary];
        world.all_gather_into(&own?.concat(), &mut logits, share.counts(Block::Vocabulary))?; // parallel
        Ok(logits)
    })
}

fn values(tensor: Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

struct Llama<'s> {
    settings: &'s Settings,
    weights: Weights,
    /// The keys and the values so far, by layer and key-value head.
    cache: HashMap<(String, u32), [Vec<Tensor>; 2]>,
}

impl Llama<'_> {
    fn weight(&self, module: &str, piece: Option<u32>) -> &Tensor {
        &self.weights[&(format!("{module}.weight"), piece)]
    }

    fn linear(&self, module: &str, piece: u32, x: &Tensor) -> Result<Tensor> {
        Ok(x.matmul(&self.weight(module, Some(piece)).t()?)?)
    }

    fn norm(&self, module: &str, x: &Tensor) -> Result<Tensor> {
        Ok(ops::rms_norm(
            x,
            self.weight(module, None),
            self.settings.epsilon,
        )?)
    }

    /// A row of a piece of the embedding. A piece without it gives −0, the one number that changes no sum.
    fn embed(&self, piece: u32, row: Option<u64>) -> Result<Vec<f32>> {
        let table = self.weight(EMBEDDING, Some(piece));
        match row.filter(|&row| row < table.dims()[0] as u64) {
            Some(row) => values(table.get(row as usize)?),
            None => Ok(vec![-0.0; self.settings.hidden]), // parallel
        }
    }

    /// What one key-value head and its queries add to the residual stream.
    fn attend(
        &mut self,
        layer: &str,
        piece: u32,
        x: &Tensor,
        [cos, sin]: &[Tensor; 2],
    ) -> Result<Vec<f32>> {
        let width = self.settings.head_dim;
        let module = |name| format!("{layer}.self_attn.{name}_proj");
        let rotated = |name| {
            let heads = self
                .linear(&module(name), piece, x)?
                .reshape((1, (), 1, width))?;
            Ok(rotary_emb::rope(&heads, cos, sin)?.reshape(((), width))?)
        };
        let queries = rotated("q")?;
        let key = rotated("k")?;
        let value = self.linear(&module("v"), piece, x)?;
        let [past_keys, past_values] = self.cache.entry((layer.into(), piece)).or_default();
        past_keys.push(key);
        past_values.push(value);

        let scores = queries.matmul(&Tensor::cat(past_keys, 0)?.t()?)?;
        let weights = ops::softmax_last_dim(&(scores / (width as f64).sqrt())?)?;
        let mixed = weights.matmul(&Tensor::cat(past_values, 0)?)?;
        values(self.linear(&module("o"), piece, &mixed.reshape((1, ()))?)?)
    }

    /// What one slice of the MLP adds to the residual stream.
    fn mlp(&self, layer: &str, piece: u32, x: &Tensor) -> Result<Vec<f32>> {
        let linear = |name, x: &Tensor| self.linear(&format!("{layer}.mlp.{name}_proj"), piece, x);
        let gated = (linear("gate", x)?.silu()? * linear("up", x)?)?;
        values(linear("down", &gated)?)
    }
}
