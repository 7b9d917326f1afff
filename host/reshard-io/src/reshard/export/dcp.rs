//! A native distributed checkpoint, as FSDP2 jobs and Megatron load it.

use std::collections::BTreeMap;

use shardwright_reshard_math::Region;

use super::job::add_tracker;
use super::options::{ExportOptions, OptimizerForm};
use crate::conventions::state_dict::Keys;
use crate::dcp::Native;
use crate::error::{Error, Result};
use crate::megatron::{BACKEND_FILE, COMMON_FILE};
use crate::pickle::Value;
use crate::publish::Output;
use crate::reshard::options::place;
use crate::reshard::plan::Form;
use crate::torch::archive;
use crate::{Checkpoint, OutputFile, ReshardOptions};

const MEGATRON_BACKEND: &str = concat!(
    r#"{"sharded_backend": "torch_dist", "sharded_backend_version": 1, "#,
    r#""common_backend": "torch", "common_backend_version": 1}"#,
);

#[derive(Debug)]
pub(super) struct Dcp {
    pub stored: Checkpoint,
    pub native: Native,
    /// For `torch_dist`: the iteration's folder, and the top dict that lies in it.
    pub megatron: Option<(String, Value)>,
    pub job_flags: Vec<String>,
}

impl Form for Dcp {
    fn checkpoint(&self) -> &Checkpoint {
        &self.stored
    }

    fn files(&self) -> Vec<OutputFile> {
        self.native.files()
    }

    fn job_flags(&self) -> &[String] {
        &self.job_flags
    }

    fn add_to<'a>(&'a self, output: &mut Output<'a>) {
        self.native.add_to(&self.stored, output);
        if let Some((folder, common)) = &self.megatron {
            let write = |target: &_| archive::write_value(&self.stored, target, common);
            output.add_small(format!("{folder}/{COMMON_FILE}"), write);
            output.add_text(&format!("{folder}/{BACKEND_FILE}"), MEGATRON_BACKEND);
            add_tracker(folder, output);
        }
    }
}

/// A native checkpoint loads on any mesh, so the degrees only choose its chunks.
pub(super) fn plan(
    source: &Checkpoint,
    options: &ExportOptions,
    layout: &ReshardOptions,
) -> Result<Dcp> {
    let keys = Keys {
        model: options.model_key.as_deref(),
        optimizer: options.optimizer_key.as_deref(),
    };
    let with_optimizer = options.optimizer != OptimizerForm::None;
    let stored = source.as_state_dict(&options.selection, with_optimizer, keys)?;
    let mut sharding = layout.to_sharding()?;
    sharding.vocab_multiple = 1;
    let (table, _) = place(&stored, &sharding, layout)?;
    let chunks = |number: usize| {
        let info = &stored.stored()[number].info;
        let mut first_holders = BTreeMap::new();
        if !stored.state.complex.contains(info.name()) {
            for (position, rank) in (0..).zip(table.ranks_of(number)) {
                let shard = table.layout(number).shard(position);
                let shard = shard.map_err(|error| Error::tensor(info.name(), error))?;
                for block in shard.blocks().filter(|block| !block.region.is_empty()) {
                    first_holders.entry(block.region).or_insert(rank);
                }
            }
        }
        if first_holders.is_empty() {
            first_holders.insert(Region::whole(info.dims()), 0);
        }
        let chunks = first_holders.into_iter();
        Ok(chunks.map(|(region, rank)| (rank, region)).collect())
    };
    let native = Native::new(&stored, "", true, chunks)?;
    Ok(Dcp {
        stored,
        native,
        megatron: None,
        job_flags: Vec::new(),
    })
}
