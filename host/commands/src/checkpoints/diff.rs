//! `diff`: how two checkpoints differ.

use std::path::PathBuf;

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};
use shardwright_config_io::options;
use shardwright_reshard_io::{
    Comparison, DiffOptions, Difference, Selection, TensorInfo, Tolerance,
};

use super::source::{SeenAs, SourceOptions, pass_on};
use crate::request::needs;
use crate::{Caller, Error, Input, Streamed, path_keyword};

options! {
    /// What [`diff`] is asked.
    pub struct DiffRequest {
        /// A checkpoint folder, or one safetensors or torch.save file
        #[serde(deserialize_with = "path_keyword")]
        #[arg(required = true)]
        pub first: PathBuf,
        /// The checkpoint to compare it with
        #[serde(deserialize_with = "path_keyword")]
        #[arg(required = true)]
        pub second: PathBuf,
        /// Accept values within X + rtol * |second's value|, whatever their types
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        pub atol: Option<f64>,
        /// Accept values within atol + X * |second's value|, whatever their types
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        pub rtol: Option<f64>,
        /// See both under these names, whichever trainers saved them
        #[serde(rename = "as")]
        #[arg(long = "as", value_name = "NAMES")]
        pub seen_as: Option<SeenAs>,
        /// With --as: the model's config.json, or its folder [default: each one's own, or else the other's]
        #[arg(long, value_name = "MODEL")]
        pub config: Option<Input>,
        /// Leave out the tensors, entries, settings and files that match; may be repeated
        #[arg(long, value_name = "GLOB")]
        pub skip: Vec<String>,
    }
}

/// What [`diff`] answers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiffReport {
    /// What differs.
    pub found: Comparison,
    /// Whether there was a tolerance.
    pub has_tolerance: bool,
    /// How many tensors the first checkpoint has.
    pub tensors: usize,
    /// Their size.
    pub bytes: u64,
}

/// Compares two checkpoints bit for bit or within a tolerance, whatever their sharding.
///
/// # Errors
/// If either cannot be read, or a tolerance is negative.
pub fn diff(request: &DiffRequest, caller: &dyn Caller) -> Result<DiffReport, Error> {
    needs(
        ("--config", request.config.is_some()),
        ("--as", request.seen_as.is_some()),
    )?;
    let mut options = DiffOptions::default();
    if request.atol.is_some() || request.rtol.is_some() {
        let tolerance = Tolerance::new(request.atol.unwrap_or(0.0), request.rtol.unwrap_or(0.0));
        options.tolerance = Some(tolerance?);
    }
    let source = SourceOptions {
        config: request.config.clone(),
        source_ranks: None,
    };
    let mut first = source.open(&request.first, caller)?;
    let mut second = source.open(&request.second, caller)?;
    if !request.skip.is_empty() {
        let mut selection = Selection::default();
        selection.skip.clone_from(&request.skip);
        first = first.selected(&selection)?;
        second = second.selected(&selection)?;
    }
    if let Some(names) = request.seen_as {
        first.share_config(&second);
        second.share_config(&first);
        first = names.view(&first, caller)?;
        second = names.view(&second, caller)?;
    }
    let found = first.diff_with(&second, &options, caller.progress(first.bytes()))?;
    if let Some(name) = found.not_compared.first() {
        let count = found.not_compared.len();
        let note = format!(
            "one of them is tensors alone, so the other's files, such as {name:?}, were not compared ({count} in all)"
        );
        pass_on(&request.first, &[note], caller);
    }
    Ok(DiffReport {
        found,
        has_tolerance: options.tolerance.is_some(),
        tensors: first.tensors().len(),
        bytes: first.bytes(),
    })
}

impl Serialize for DiffReport {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let found = &self.found;
        let tensors = found.differences.iter();
        let tensors = tensors.map(|(difference, gap)| joined(as_json(difference), json!(gap)));
        let entries = found.entries.iter().map(
            |entry| json!({"tensor": entry.name, "kind": entry.kind, "first": entry.first, "second": entry.second}),
        );
        let tolerated = found.tolerated.iter();
        let tolerated =
            tolerated.map(|(info, gap)| joined(json!({"tensor": info.name()}), json!(gap)));

        let mut map = serializer.serialize_map(None)?;
        let is_identical = found.is_empty() && found.tolerated.is_empty();
        map.serialize_entry("identical", &is_identical)?;
        if self.has_tolerance {
            map.serialize_entry("within_tolerance", &found.is_empty())?;
        }
        map.serialize_entry("differences", &Streamed(tensors.chain(entries)))?;
        if self.has_tolerance {
            map.serialize_entry("tolerated", &Streamed(tolerated))?;
        }
        if !found.not_compared.is_empty() {
            map.serialize_entry("not_compared", &found.not_compared)?;
        }
        map.end()
    }
}

/// The keys of both objects.
fn joined(mut entry: Value, more: Value) -> Value {
    if let (Some(entry), Value::Object(more)) = (entry.as_object_mut(), more) {
        entry.extend(more);
    }
    entry
}

fn as_json(difference: &Difference) -> Value {
    let described = |info: &TensorInfo| json!({"dtype": info.dtype(), "shape": info.shape()});
    let (kind, details) = match difference {
        Difference::OnlyInFirst(info) => ("only_in_first", json!({"first": described(info)})),
        Difference::OnlyInSecond(info) => ("only_in_second", json!({"second": described(info)})),
        Difference::Description(first, second) => {
            let kind = if first.dtype() == second.dtype() {
                "shape"
            } else {
                "dtype"
            };
            (
                kind,
                json!({"first": described(first), "second": described(second)}),
            )
        }
        Difference::Values(_, values) => ("values", json!(values)),
    };
    joined(
        json!({"tensor": difference.tensor(), "kind": kind}),
        details,
    )
}
