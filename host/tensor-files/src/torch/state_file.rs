//! The trainer's entries beside safetensors files, which can hold only tensors.
//!
//! It is a `torch.save` dict: `version`; `values` and `archives`, the entries that were parsed and
//! those that were copied unread as bytes; `nesting`; and `complex`.

use std::path::Path;

use super::file as torch_file;
use crate::Dtype;
use crate::error::{Error, Result};
use crate::pickle::Value;
use crate::state_dict::Catalog;
use crate::state_dict::{Entry, TrainerState};
use crate::view::{self, View};

/// The file's name.
pub const NAME: &str = "shardwright-trainer-state.pt";
const VERSION: u64 = 1;

/// What the file holds for a state.
pub fn encode(state: &TrainerState) -> Value {
    let (mut values, mut archives) = (Vec::new(), Vec::new());
    for (name, entry) in &state.entries {
        match *entry {
            Entry::Parsed(ref value) => values.push((name.as_str(), value.clone())),
            Entry::Stored { file, offset, len } => {
                archives.push((name.as_str(), bytes(file, offset, len).into()))
            }
        }
    }
    Value::dict([
        ("version", VERSION.into()),
        ("values", Value::dict(values)),
        ("archives", Value::dict(archives)),
        (
            "nesting",
            Value::dict(
                state
                    .nesting
                    .iter()
                    .map(|(name, keys)| (name.as_str(), keys.clone())),
            ),
        ),
        (
            "complex",
            Value::list(state.complex.iter().map(|name| name.as_str().into())),
        ),
    ])
}

/// A range of a source file.
pub fn bytes(file: u32, offset: u64, len: u64) -> View {
    View::stored(
        file,
        offset,
        Dtype::U8,
        view::shape(&[len]).expect("one dimension"),
        &[1],
    )
}

/// Adds the entries of the file in `folder`, if there is one.
pub fn read(catalog: &mut Catalog, folder: &Path) -> Result<()> {
    let path = folder.join(NAME);
    if !path.exists() {
        return Ok(());
    }
    let saved = torch_file::open(&mut catalog.sources, &path, None)?;
    if saved.get("version").count() != Some(VERSION) {
        return Err(Error::invalid(
            &path,
            format!(
                "it is in format version {}, and this Shardwright reads version {VERSION}",
                saved.get("version")
            ),
        ));
    }
    let state = &mut catalog.state;
    state.entries.extend(
        saved
            .get("values")
            .named()
            .map(|(name, value)| (name.into(), Entry::Parsed(value.clone()))),
    );
    for (name, archive) in saved.get("archives").named() {
        let view = archive.view().filter(|view| view.dtype == Dtype::U8);
        let piece = view
            .and_then(|view| view.pieces.first())
            .filter(|piece| piece.strides() == [1]);
        let piece = piece.ok_or_else(|| {
            Error::invalid(&path, format!("entry {name:?} is not a run of bytes"))
        })?;
        state.entries.insert(
            name.into(),
            Entry::Stored {
                file: piece.file,
                offset: piece.offset,
                len: piece.size()[0],
            },
        );
    }
    state.nesting.extend(
        saved
            .get("nesting")
            .named()
            .map(|(name, keys)| (name.into(), keys.clone())),
    );
    state.complex.extend(
        saved
            .get("complex")
            .items()
            .iter()
            .filter_map(|name| Some(name.text()?.to_owned())),
    );
    Ok(())
}
