//! The command line: one run for each degree, and a comparison of their logits.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;
use shardwright_det_runtime::{Communicator, Options, Shape}; // parallel

use crate::settings::Settings;

/// Decodes greedily at several tensor degrees, and fails unless all logits have the same bits.
#[derive(Parser)]
pub struct Request {
    /// A folder with config.json and safetensors
    #[arg(default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/../tiny-llama"))]
    pub model: PathBuf,
    /// The tokens to start from
    #[arg(long, value_delimiter = ',', default_value = "1,70,99,5")]
    prompt: Vec<usize>,
    /// How many tokens to add
    #[arg(long, default_value_t = 8)]
    new_tokens: usize,
    /// The tensor degrees to compare
    #[arg(long, value_delimiter = ',', default_value = "1,2,3,4")]
    degrees: Vec<u32>,
    /// Write the tokens and the logits of each position to this file, as JSON
    #[arg(long)]
    output: Option<PathBuf>,
}

/// The prompt with the new tokens, and the logits after each token but the last.
pub struct Decoded {
    tokens: Vec<usize>,
    logits: Vec<Vec<f32>>,
}

impl Request {
    /// Decodes with `step`, which takes a token and its position, and gives the logits of the next.
    pub fn run(&self, mut step: impl FnMut(usize, usize) -> Result<Vec<f32>>) -> Result<Decoded> {
        let mut tokens = self.prompt.clone();
        let mut logits = Vec::new();
        for position in 0..self.prompt.len() + self.new_tokens - 1 {
            let row = step(tokens[position], position)?;
            if position + 1 == tokens.len() {
                tokens.extend((0..row.len()).max_by(|&a, &b| row[a].total_cmp(&row[b])));
            }
            logits.push(row);
        }
        Ok(Decoded { tokens, logits })
    }
}

impl Decoded {
    fn bits(&self) -> impl Iterator<Item = u32> {
        self.logits.iter().flatten().map(|logit| logit.to_bits())
    }
}

pub fn degrees(decode: fn(&Request, &Settings, Communicator) -> Result<Decoded>) -> Result<()> {
    let request = Request::parse();
    let settings = Settings::read(&request.model)?;
    let vocabulary = settings.vocabulary;
    let is_known = request.prompt.iter().all(|&token| token < vocabulary);
    ensure!(is_known, "the model has only {vocabulary} tokens");
    ensure!(request.new_tokens > 0, "--new-tokens must be at least 1");
    let mut runs: Vec<Decoded> = Vec::new();
    for &degree in &request.degrees {
        let shape = Shape::new(1, degree)?; // parallel
        let one_rank = |world| decode(&request, &settings, world); // parallel
        let ranks = Communicator::on_threads(shape, &Options::default(), one_rank)?; // parallel
        for decoded in ranks {
            runs.push(decoded?);
            let is_same = runs[0].bits().eq(runs[runs.len() - 1].bits());
            ensure!(is_same, "the logits differ at degree {degree}");
            runs.truncate(1);
        }
        let count = runs[0].bits().count();
        println!(
            "degree {degree}: {count} logits agree; tokens {:?}",
            runs[0].tokens
        );
    }
    if let Some(path) = &request.output {
        let Decoded { tokens, logits } = &runs[0];
        let json = serde_json::json!({"tokens": tokens, "logits": logits});
        std::fs::write(path, json.to_string())?;
    }
    Ok(())
}
