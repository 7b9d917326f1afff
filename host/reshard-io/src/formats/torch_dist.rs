//! A native distributed checkpoint, with what Megatron keeps beside one.

use std::path::PathBuf;

use crate::error::Result;
use crate::state_dict::Entry;
use crate::{Catalog, Format, dcp, files, megatron};

/// `paths` are its lists of chunks.
pub(super) fn read(catalog: &mut Catalog, paths: &[PathBuf]) -> Result<Format> {
    dcp::read(catalog, paths)?;
    // Before 0.19, Megatron keeps its settings beside the checkpoint.
    let common = files::parent(&paths[0]).join(megatron::COMMON_FILE);
    if common.is_file() && !catalog.state.entries.contains_key(megatron::COMMON_ENTRY) {
        let (file, len) = files::open(&common)?;
        let (file, offset) = (catalog.sources.add(&common, file, None)?, 0);
        let entry = Entry::Stored { file, offset, len };
        let entries = &mut catalog.state.entries;
        entries.insert(megatron::COMMON_ENTRY.into(), entry);
    }
    Ok(Format::TorchNative)
}
