//! A two-layer transformer over characters, and the loss and gradients of one micro-batch.

use candle_core::{D, Device, Result, Tensor, Var};
use candle_nn::{loss, ops};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const CORPUS: &[u8] = include_bytes!("corpus.txt");
/// Letters, and one token for everything else. No number of ranks here divides it.
const VOCABULARY: usize = 29;
const CONTEXT: usize = 16;
const WIDTH: usize = 32;
const HEADS: usize = 2;
const LAYERS: usize = 2;
const SEQUENCES: usize = 2;
const DROPOUT: f32 = 0.1;

pub struct Parameter {
    pub name: String,
    pub shape: [usize; 2],
    pub values: Vec<f32>,
}

/// Randomness that depends on what it is for, and never on the rank that draws it.
fn keyed(step: u64, leaf: u64) -> ChaCha8Rng {
    let mut random = ChaCha8Rng::seed_from_u64(step);
    random.set_stream(leaf);
    random
}

pub fn initial_parameters() -> Vec<Parameter> {
    let mut shapes = vec![
        ("tokens".to_owned(), [VOCABULARY, WIDTH]),
        ("positions".to_owned(), [CONTEXT, WIDTH]),
    ];
    for layer in 0..LAYERS {
        let matrices = [
            ("qkv", [WIDTH, 3 * WIDTH]),
            ("out", [WIDTH, WIDTH]),
            ("up", [WIDTH, 4 * WIDTH]),
            ("down", [4 * WIDTH, WIDTH]),
        ];
        shapes.extend(matrices.map(|(name, shape)| (format!("layers.{layer}.{name}"), shape)));
    }
    // The bias has one row, so all ranks but the first hold an empty shard of it.
    shapes.extend([
        ("head".to_owned(), [WIDTH, VOCABULARY]),
        ("bias".to_owned(), [1, VOCABULARY]),
    ]);
    let mut random = keyed(u64::MAX, 0);
    let parameter = |(name, shape): (String, [usize; 2])| {
        let values = (0..shape[0] * shape[1])
            .map(|_| random.random_range(-0.1..0.1))
            .collect();
        Parameter {
            name,
            shape,
            values,
        }
    };
    shapes.into_iter().map(parameter).collect()
}

fn token(character: u8) -> u32 {
    match character {
        b'a'..=b'z' => (character - b'a').into(),
        b'.' => 26,
        b',' => 27,
        _ => 28,
    }
}

fn normalised(x: &Tensor) -> Result<Tensor> {
    x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-5)?.sqrt()?)
}

fn dropout(x: &Tensor, random: &mut ChaCha8Rng) -> Result<Tensor> {
    let kept =
        (0..x.elem_count()).map(|_| f32::from(random.random::<f32>() >= DROPOUT) / (1.0 - DROPOUT));
    x * Tensor::from_iter(kept, x.device())?.reshape(x.shape())?
}

fn attention(qkv: &Tensor) -> Result<Tensor> {
    let part = |index| {
        let heads = qkv.narrow(1, index * WIDTH, WIDTH)?.reshape((
            SEQUENCES,
            CONTEXT,
            HEADS,
            WIDTH / HEADS,
        ))?;
        heads.transpose(1, 2)?.contiguous()
    };
    let future = (0..CONTEXT * CONTEXT).map(|i| {
        if i % CONTEXT > i / CONTEXT {
            -1e9f32
        } else {
            0.0
        }
    });
    let mask = Tensor::from_iter(future, qkv.device())?.reshape((CONTEXT, CONTEXT))?;
    let scores = (part(0)?.matmul(&part(1)?.t()?)? / ((WIDTH / HEADS) as f64).sqrt())?
        .broadcast_add(&mask)?;
    ops::softmax(&scores, D::Minus1)?
        .matmul(&part(2)?)?
        .transpose(1, 2)?
        .reshape((SEQUENCES * CONTEXT, WIDTH))
}

/// The loss of micro-batch `leaf` of `step`, and its gradient for each parameter.
pub fn loss_and_gradients(
    parameters: &[Parameter],
    step: u64,
    leaf: u64,
) -> Result<(f32, Vec<Vec<f32>>)> {
    let (device, mut random) = (&Device::Cpu, keyed(step, leaf));
    let variables = parameters
        .iter()
        .map(|parameter| Var::from_slice(&parameter.values, &parameter.shape, device));
    let variables = variables.collect::<Result<Vec<_>>>()?;
    let [tokens, positions, layers @ .., head, bias] = &variables[..] else {
        candle_core::bail!("too few parameters")
    };

    let starts = [(); SEQUENCES].map(|()| random.random_range(0..CORPUS.len() - CONTEXT));
    let text = |shift| {
        Tensor::from_iter(
            starts
                .iter()
                .flat_map(|start| &CORPUS[start + shift..][..CONTEXT])
                .map(|&c| token(c)),
            device,
        )
    };
    let mut x = (tokens.index_select(&text(0)?, 0)? + positions.repeat((SEQUENCES, 1))?)?;
    for [qkv, out, up, down] in layers.as_chunks().0 {
        x = (&x
            + dropout(
                &attention(&normalised(&x)?.matmul(qkv)?)?.matmul(out)?,
                &mut random,
            )?)?;
        x = (&x
            + dropout(
                &normalised(&x)?.matmul(up)?.gelu()?.matmul(down)?,
                &mut random,
            )?)?;
    }
    let loss = loss::cross_entropy(
        &normalised(&x)?.matmul(head)?.broadcast_add(bias)?,
        &text(1)?,
    )?;

    let gradients = loss.backward()?;
    let flat = |variable: &Var| match gradients.get(variable) {
        Some(gradient) => gradient.flatten_all()?.to_vec1(),
        None => candle_core::bail!("a parameter has no gradient"),
    };
    Ok((
        loss.to_scalar()?,
        variables.iter().map(flat).collect::<Result<_>>()?,
    ))
}
