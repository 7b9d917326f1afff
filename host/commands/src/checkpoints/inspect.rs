//! `inspect`: a checkpoint's tensors.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Serialize;
use shardwright_config_io::options;
use shardwright_reshard_io::{Checkpoint, Dtype, Format};

use super::source::{SeenAs, SourceOptions};
use crate::report::hexadecimal;
use crate::{Caller, Error, path_keyword};

options! {
    /// What [`inspect`] is asked.
    pub struct InspectRequest {
        /// A checkpoint folder, or one safetensors or torch.save file
        #[serde(deserialize_with = "path_keyword")]
        #[arg(required = true)]
        pub checkpoint: PathBuf,
        /// Hash each whole tensor's row-major little-endian bytes
        #[arg(long)]
        pub sha256: bool,
        /// See it under these names
        #[serde(rename = "as")]
        #[arg(long = "as", value_name = "NAMES")]
        pub seen_as: Option<SeenAs>,
        #[flatten = "..source"]
        pub source: SourceOptions,
    }
}

/// What [`inspect`] answers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InspectReport {
    /// The whole tensors, by name.
    pub tensors: BTreeMap<String, Inspected>,
    /// How the checkpoint is stored.
    pub format: Format,
    /// The size of all its tensors.
    pub bytes: u64,
    /// What was inferred, and what was passed over.
    pub notes: Vec<String>,
    /// The names of its values that are not tensors.
    pub entries: Vec<String>,
}

/// One whole tensor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspected {
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Vec<u64>,
    /// Its size.
    #[serde(skip)]
    pub bytes: u64,
    /// Its hash in hexadecimal, if that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

impl InspectRequest {
    /// Opens the checkpoint, and reads none of its tensors.
    ///
    /// # Errors
    /// As [`Checkpoint::open`] and [`Checkpoint::as_hf`].
    pub fn open(&self, caller: &dyn Caller) -> Result<Checkpoint, Error> {
        let checkpoint = self.source.open(&self.checkpoint, caller)?;
        match self.seen_as {
            Some(names) => names.view(&checkpoint, caller),
            None => Ok(checkpoint),
        }
    }
}

/// Lists a checkpoint's tensors, whatever its sharding.
///
/// # Errors
/// If it cannot be opened, or copies within it disagree.
pub fn inspect(request: &InspectRequest, caller: &dyn Caller) -> Result<InspectReport, Error> {
    let checkpoint = request.open(caller)?;
    let hashes = if request.sha256 {
        checkpoint.sha256(caller.progress(checkpoint.bytes()))?
    } else {
        checkpoint.verify_replicas()?;
        Vec::new()
    };
    let mut hashes = hashes.iter().map(|hash| hexadecimal(hash));
    let tensors = checkpoint.tensors().map(|tensor| {
        let inspected = Inspected {
            dtype: tensor.dtype(),
            shape: tensor.shape().into(),
            bytes: tensor.bytes(),
            sha256: hashes.next(),
        };
        (tensor.name().into(), inspected)
    });
    Ok(InspectReport {
        tensors: tensors.collect(),
        format: checkpoint.format(),
        bytes: checkpoint.bytes(),
        notes: checkpoint.notes().into(),
        entries: checkpoint.entries().map(String::from).collect(),
    })
}
