//! Decodes with a Hugging Face Llama at tensor degrees 1 to 4, and requires the same bits in every logit.
//!
//! ```console
//! $ cargo run --release -p tensor-parallel                    # a tiny model
//! $ cargo run --release -p tensor-parallel -- SmolLM2-135M    # or any folder with a Llama
//! ```
//!
//! The lines that exist only because of parallelism end in `// parallel`.

mod compare;
mod llama;
mod matrix;
mod settings;

fn main() -> anyhow::Result<()> {
    compare::degrees(llama::decode)
}
