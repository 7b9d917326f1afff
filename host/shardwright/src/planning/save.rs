//! Writing a result without harming what it was made from.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use shardwright_config_io::SavedLayout;
use shardwright_cost_model::Layout;

use super::job_args::Setup;
use crate::output::write_whole;

/// Refuses an output that is one of the files that it is made from.
pub fn check_not_input(path: &Path, inputs: &[PathBuf]) -> anyhow::Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let is_target = |input: &PathBuf| input.canonicalize().is_ok_and(|input| input == target);
    ensure!(
        !inputs.iter().any(is_target),
        "{} is the input; choose another name for the output",
        path.display()
    );
    Ok(())
}

pub fn text(path: &Path, text: &str, setup: &Setup) -> anyhow::Result<()> {
    check_not_input(path, &setup.inputs)?;
    write_whole(path, |file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn layout(path: &Path, layout: &Layout, setup: &Setup) -> anyhow::Result<()> {
    check_not_input(path, &setup.inputs)?;
    let saved = SavedLayout::new(&setup.model_name, &setup.cluster, &setup.planner, layout)?;
    Ok(saved.write(path)?)
}
