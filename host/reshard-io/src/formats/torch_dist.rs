//! A native distributed checkpoint, with what Megatron keeps beside one.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::state_dict::Entry;
use crate::torch::{file as torch_file, nested};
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
    let is_megatrons = common.with_file_name(megatron::BACKEND_FILE).is_file()
        && catalog
            .state
            .entries
            .keys()
            .any(|name| name.contains("/shard_"));
    if is_megatrons && !catalog.state.entries.contains_key(megatron::COMMON_ENTRY) {
        let problem = "common.pt is missing, which has the run's arguments and progress; for the weights alone, put \
            that of another iteration there, or `torch.save` an empty dict";
        return Err(Error::incomplete(files::parent(&paths[0]), problem));
    }
    if is_megatrons {
        read_progress(catalog, files::parent(&paths[0]))?;
    }
    Ok(Format::TorchNative)
}

/// Adds the counts in an iteration's folder, if Megatron put any there.
pub(super) fn read_progress(catalog: &mut Catalog, folder: &Path) -> Result<()> {
    let path = folder.join(megatron::PROGRESS_FILE);
    if !path.is_file() {
        return Ok(());
    }
    let counts = torch_file::open(&mut catalog.sources, &path, None)?;
    nested::add_entries(catalog, &path, &[megatron::PROGRESS_ENTRIES], &counts)
}
