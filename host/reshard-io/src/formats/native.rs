//! PyTorch's native distributed checkpoint: a pickled `.metadata` that lists chunks of `.distcp` files.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_reshard_math::{MAX_DIMS, Region, Shape};

use super::pickle::{Item, Pickle};
use super::torch_chunk::{self, TorchType};
use crate::checkpoint::{Catalog, Extent, Geometry};
use crate::error::{Error, Result};
use crate::{Format, files};

const MAX_METADATA_BYTES: u64 = 1 << 30;

/// One reader for each metadata file: the joint one, or one for each rank.
struct Reader<'a> {
    catalog: &'a mut Catalog,
    path: &'a Path,
    /// Where each chunk is, by tensor and offsets.
    storage: HashMap<(&'a str, Vec<u64>), Item<'a>>,
    /// The number and length of each data file opened so far.
    opened: HashMap<&'a str, (u32, u64)>,
}

pub(super) fn read(catalog: &mut Catalog, paths: &[PathBuf]) -> Result<Format> {
    let mut not_tensors = std::collections::BTreeSet::new();
    for path in paths {
        let bytes = files::read(path, MAX_METADATA_BYTES)?;
        let pickle = Pickle::parse(&bytes).map_err(|problem| Error::invalid(path, problem))?;
        let root = pickle.root();
        if root.callee().name() != Some("Metadata") {
            return Err(Error::invalid(
                path,
                "this pickle is not the metadata of a PyTorch distributed checkpoint",
            ));
        }
        let located = root
            .field("storage_data")
            .pairs()
            .filter_map(|(index, place)| {
                Some((
                    (
                        index.field("fqn").text()?,
                        index.field("offset").numbers(MAX_DIMS)?,
                    ),
                    place,
                ))
            });
        let mut reader = Reader {
            catalog,
            path,
            storage: located.collect(),
            opened: HashMap::new(),
        };
        for (name, entry) in root.field("state_dict_metadata").pairs() {
            let name = name
                .text()
                .ok_or_else(|| Error::invalid(path, "an entry's name is not text"))?;
            if entry.callee().name() == Some("BytesStorageMetadata") {
                not_tensors.insert(name.to_owned());
            } else {
                reader.tensor(name, entry)?;
            }
        }
    }
    if let Some(example) = not_tensors.first() {
        let count = not_tensors.len();
        catalog.notes.push(format!("{count} entries, such as {example:?}, are pickled Python values and not tensors; they are left out"));
    }
    Ok(Format::TorchNative)
}

impl<'a> Reader<'a> {
    fn tensor(&mut self, name: &'a str, entry: Item<'a>) -> Result<()> {
        let path = self.path;
        let fault =
            |problem: &dyn std::fmt::Display| Error::invalid(path, Error::tensor(name, problem));
        let numbers = |item: Item<'_>, field: &str| {
            item.field(field)
                .numbers(MAX_DIMS)
                .ok_or_else(|| fault(&format!("its {field} must be at most {MAX_DIMS} numbers")))
        };
        let properties = entry.field("properties");
        // Older versions of PyTorch pickle the properties as a dict.
        let type_name = properties
            .state()
            .get(0)
            .name()
            .or(properties.field("dtype").name())
            .unwrap_or("unknown");
        let kind = TorchType::named(type_name)
            .ok_or_else(|| fault(&format!("safetensors has no type for {type_name:?}")))?;
        let shape =
            Shape::new(&kind.unpacked(&numbers(entry, "size")?)).map_err(|error| fault(&error))?;
        let tensor =
            self.catalog
                .declare(path, &Arc::from(name), kind.dtype, Extent::Exactly(shape))?;

        for chunk in entry.field("chunks").items() {
            let (offsets, sizes) = (numbers(chunk, "offsets")?, numbers(chunk, "sizes")?);
            let region = Region::new(&kind.unpacked(&offsets), &kind.unpacked(&sizes))
                .map_err(|error| fault(&error))?;
            if region.is_empty() {
                continue;
            }
            let place = self.storage.remove(&(name, offsets));
            let place = place.ok_or_else(|| {
                fault(&format!(
                    "chunk {region:?} is listed twice, or has no place in any file"
                ))
            })?;
            if place.field("transform_descriptors").items().len() > 0 {
                return Err(fault(
                    &"it is compressed or otherwise transformed, which is not supported",
                ));
            }
            let (Some(relative), Some(start), Some(len)) = (
                place.field("relative_path").text(),
                place.field("offset").number(),
                place.field("length").number(),
            ) else {
                return Err(fault(&format!(
                    "chunk {region:?} lacks its file, offset or length"
                )));
            };
            let (file, file_len) = self.data_file(relative, name)?;
            let sources = &self.catalog.sources;
            let in_file =
                |problem: String| Error::invalid(sources.path(file), Error::tensor(name, problem));
            if start + len > file_len {
                return Err(in_file(format!(
                    "truncated: its chunk ends {} bytes past the end of the file",
                    start + len - file_len
                )));
            }
            let (offset, strides) =
                torch_chunk::locate(&*sources.open(file)?, start..start + len, kind, &sizes)
                    .map_err(in_file)?;
            self.catalog.place(
                tensor,
                file,
                offset,
                Geometry {
                    strides,
                    ..Geometry::plain(region)
                },
            )?;
        }
        Ok(())
    }

    fn data_file(&mut self, relative: &'a str, tensor: &str) -> Result<(u32, u64)> {
        if let Some(&known) = self.opened.get(relative) {
            return Ok(known);
        }
        let path = files::beside(self.path, relative, tensor)?;
        let (file, len) = files::open(&path).map_err(|error| error.while_seeking(tensor))?;
        files::start(&path, &file, len).map_err(|error| error.while_seeking(tensor))?;
        let rank = relative
            .strip_prefix("__")
            .and_then(|rest| rest.split('_').next()?.parse().ok());
        let known = (self.catalog.sources.add(&path, file, rank)?, len);
        self.opened.insert(relative, known);
        Ok(known)
    }
}
