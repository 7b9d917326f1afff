//! The trainer's entries beside safetensors files, which can hold only tensors.
//!
//! It is a `torch.save` dict: `version`; `values` and `archives`, the entries that were parsed and
//! those that were copied unread as bytes; `nesting`; and `complex`.

use std::path::Path;

use super::file as torch_file;
use crate::Dtype;
use crate::error::{Error, Result, unknown_version};
use crate::pickle::Value;
use crate::state_dict::{Catalog, Entry, TrainerState};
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
    let nesting = state.nesting.iter();
    let nesting = nesting.map(|(name, keys)| (name.as_str(), keys.clone()));
    let complex = state.complex.iter().map(|name| name.as_str().into());
    Value::dict([
        ("version", VERSION.into()),
        ("values", Value::dict(values)),
        ("archives", Value::dict(archives)),
        ("nesting", Value::dict(nesting)),
        ("complex", Value::list(complex)),
    ])
}

/// A range of a source file.
pub fn bytes(file: u32, offset: u64, len: u64) -> View {
    let shape = view::shape(&[len]).expect("one dimension");
    View::stored(file, offset, Dtype::U8, shape, &[1])
}

/// The reverse of that.
fn stored_entry(archive: &Value) -> Option<Entry> {
    let view = archive.view().filter(|view| view.dtype == Dtype::U8)?;
    let piece = view.pieces.first().filter(|piece| piece.strides() == [1])?;
    Some(Entry::Stored {
        file: piece.file,
        offset: piece.offset,
        len: piece.size()[0],
    })
}

/// Reads a `torch.save` dict whose `version` must be this one, if the file is there.
pub fn open_versioned(catalog: &mut Catalog, path: &Path, known: u64) -> Result<Option<Value>> {
    if !path.exists() {
        return Ok(None);
    }
    let saved = torch_file::open(&mut catalog.sources, path, None)?;
    let version = saved.get("version");
    if version.count() != Some(known) {
        return Err(Error::invalid(path, unknown_version(version, known)));
    }
    Ok(Some(saved))
}

/// Adds the entries of the file in `folder`, if there is one.
pub fn read(catalog: &mut Catalog, folder: &Path) -> Result<()> {
    let path = folder.join(NAME);
    let Some(saved) = open_versioned(catalog, &path, VERSION)? else {
        return Ok(());
    };
    let state = &mut catalog.state;
    for (name, value) in saved.get("values").named() {
        let entry = Entry::Parsed(value.clone());
        state.entries.insert(name.into(), entry);
    }
    for (name, archive) in saved.get("archives").named() {
        let unsound = || Error::invalid(&path, format!("entry {name:?} is not a run of bytes"));
        let entry = stored_entry(archive).ok_or_else(unsound)?;
        state.entries.insert(name.into(), entry);
    }
    for (name, keys) in saved.get("nesting").named() {
        state.nesting.insert(name.into(), keys.clone());
    }
    let complex = saved.get("complex").items().iter().filter_map(Value::text);
    state.complex.extend(complex.map(str::to_owned));
    Ok(())
}
