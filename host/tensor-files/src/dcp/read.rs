//! PyTorch's native distributed checkpoint: a pickled `.metadata` that lists chunks of `.distcp`
//! files, each a `torch.save` archive.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_reshard_math::{MAX_DIMS, Region, Shape, Window};

use super::read_metadata::{Metadata, Place};
use crate::error::{Error, Result};
use crate::pickle::Value;
use crate::state_dict::Entry;
use crate::state_dict::{Catalog, Extent, Sources};
use crate::torch::file as torch_file;
use crate::torch::tensor::TorchType;
use crate::view::Piece;
use crate::{files, parallel};

/// Chunks whose archives are read together. It bounds what is held before pieces share their boxes.
const BATCH: usize = 1 << 15;

struct Declared {
    number: u32,
    name: Arc<str>,
    kind: TorchType,
    shape: Shape,
}

struct Chunk {
    /// Its place in [`Reader::tensors`].
    tensor: u32,
    file: u32,
    offsets_and_sizes: [u32; 2],
    offset: u64,
    len: u64,
}

/// One reader for each metadata file: the joint one, or one for each rank.
struct Reader<'a> {
    catalog: &'a mut Catalog,
    path: &'a Path,
    metadata: Metadata,
    /// The number and length of each data file opened so far.
    opened: HashMap<u32, (u32, u64)>,
    tensors: Vec<Declared>,
    chunks: Vec<Chunk>,
}

/// Adds the tensors and entries that these lists of chunks describe: one `.metadata`, or one for each rank.
pub fn read(catalog: &mut Catalog, paths: &[PathBuf]) -> Result<()> {
    for path in paths {
        let (metadata, stored, nesting) = Metadata::read(path)?;
        let nested = nesting.named().filter(|(_, keys)| keys.items().len() > 1);
        catalog
            .state
            .nesting
            .extend(nested.map(|(name, keys)| (name.to_owned(), keys.clone())));
        let mut reader = Reader {
            catalog,
            path,
            metadata,
            opened: HashMap::new(),
            tensors: Vec::new(),
            chunks: Vec::new(),
        };
        for (name, entry) in stored.pairs() {
            let name = name
                .text()
                .ok_or_else(|| Error::invalid(path, "an entry's name is not text"))?;
            match entry.class() {
                Some("BytesStorageMetadata") => reader.entry(name)?,
                _ => reader.tensor(name, entry)?,
            }
        }
        drop(stored);
        reader.place_chunks()?;
    }
    Ok(())
}

impl Reader<'_> {
    fn entry(&mut self, name: &str) -> Result<()> {
        let place = self.metadata.take_place(name, None);
        let place = place.ok_or_else(|| {
            Error::invalid(
                self.path,
                format!("entry {name:?} has no place in any file"),
            )
        })?;
        let entry = Entry::Stored {
            file: self.data_file(place, name)?,
            offset: place.offset,
            len: place.len,
        };
        self.catalog.state.entries.insert(name.into(), entry);
        Ok(())
    }

    fn tensor(&mut self, name: &str, entry: &Value) -> Result<()> {
        let path = self.path;
        let fault = |problem: &dyn Display| Error::invalid(path, Error::tensor(name, problem));
        let unsound = |what| fault(&format!("its {what} must be at most {MAX_DIMS} numbers"));
        let properties = entry.field("properties");
        // Older versions of PyTorch pickle the properties as a dict.
        let type_name = properties
            .state()
            .at(0)
            .name()
            .or(properties.field("dtype").name())
            .unwrap_or("unknown");
        let kind = TorchType::named(type_name)
            .ok_or_else(|| fault(&format!("safetensors has no type for {type_name:?}")))?;
        let size = entry
            .field("size")
            .counts()
            .ok_or_else(|| unsound("size"))?;
        let shape = Shape::new(&kind.unpacked(&size, 2)).map_err(|error| fault(&error))?;
        let name = Arc::from(name);
        let number = self
            .catalog
            .declare(path, &name, kind.dtype, Extent::Exactly(shape))?;
        self.catalog
            .state
            .complex
            .extend(kind.is_complex().then(|| name.to_string()));
        let declared = Declared {
            number,
            name,
            kind,
            shape,
        };

        for chunk in entry.field("chunks").items() {
            let offsets_and_sizes = self
                .metadata
                .chunk(chunk)
                .ok_or_else(|| unsound("offsets and sizes"))?;
            let region =
                region(&self.metadata, kind, offsets_and_sizes).map_err(|error| fault(&error))?;
            Window::new(shape, region).map_err(|error| fault(&error))?;
            if region.is_empty() {
                continue;
            }
            let place = self
                .metadata
                .take_place(&declared.name, Some(offsets_and_sizes[0]));
            let place = place.ok_or_else(|| {
                fault(&format!(
                    "chunk {region:?} is listed twice, or has no place in any file"
                ))
            })?;
            let file = self.data_file(place, &declared.name)?;
            self.chunks.push(Chunk {
                tensor: self.tensors.len() as u32,
                file,
                offsets_and_sizes,
                offset: place.offset,
                len: place.len,
            });
        }
        self.tensors.push(declared);
        Ok(())
    }

    /// The number of the file that holds all of a place.
    fn data_file(&mut self, place: Place, tensor: &str) -> Result<u32> {
        let transformed = "it is compressed or otherwise transformed, which is not supported";
        let key = place
            .file
            .ok_or_else(|| Error::invalid(self.path, Error::tensor(tensor, transformed)))?;
        if !self.opened.contains_key(&key) {
            let relative = &self.metadata.texts.values[key as usize];
            let path = files::beside(self.path, relative, tensor)?;
            let (file, len) = files::open(&path).map_err(|error| error.while_seeking(tensor))?;
            files::start(&path, &file, len).map_err(|error| error.while_seeking(tensor))?;
            let rank = relative
                .strip_prefix("__")
                .and_then(|rest| rest.split('_').next()?.parse().ok());
            self.opened
                .insert(key, (self.catalog.sources.add(&path, file, rank)?, len));
        }
        let (file, len) = self.opened[&key];
        match place.offset.saturating_add(place.len).saturating_sub(len) {
            0 => Ok(file),
            excess => {
                let problem =
                    format!("truncated: its chunk ends {excess} bytes past the end of the file");
                Err(Error::invalid(
                    self.catalog.sources.path(file),
                    Error::tensor(tensor, problem),
                ))
            }
        }
    }

    /// Opens each chunk's archive, a file at a time.
    fn place_chunks(mut self) -> Result<()> {
        self.chunks
            .sort_unstable_by_key(|chunk| (chunk.file, chunk.offset));
        for batch in self.chunks.chunks(BATCH) {
            let runs = Vec::from_iter(
                batch
                    .chunk_by(|a, b| a.file == b.file)
                    .flat_map(|run| run.chunks(256)),
            );
            let sources = &self.catalog.sources;
            let found = parallel::filter_map(&runs, |run, _| {
                pieces(sources, &self.metadata, &self.tensors, run).map(Some)
            })?;
            for (tensor, pieces) in found.into_iter().flatten() {
                pieces
                    .into_iter()
                    .try_for_each(|piece| self.catalog.place_piece(tensor, piece))?;
            }
        }
        Ok(())
    }
}

fn region(
    metadata: &Metadata,
    kind: TorchType,
    numbers: [u32; 2],
) -> Result<Region, impl Display + use<>> {
    let [offsets, sizes] = numbers.map(|number| &metadata.lists.values[number as usize]);
    Region::new(&kind.unpacked(offsets, 0), &kind.unpacked(sizes, 2))
}

/// What some chunks of one file hold of each tensor.
fn pieces(
    sources: &Sources,
    metadata: &Metadata,
    tensors: &[Declared],
    chunks: &[Chunk],
) -> Result<BTreeMap<u32, Vec<Piece>>> {
    let file = sources.open(chunks[0].file)?;
    let mut pieces = BTreeMap::<_, Vec<_>>::new();
    for chunk in chunks {
        let Declared {
            number,
            name,
            kind,
            shape,
        } = &tensors[chunk.tensor as usize];
        let fault = |problem: String| {
            Error::invalid(sources.path(chunk.file), Error::tensor(name, problem))
        };
        let region = region(metadata, *kind, chunk.offsets_and_sizes)
            .map_err(|error| fault(error.to_string()))?;
        let value = torch_file::load(&file, chunk.file, chunk.offset..chunk.offset + chunk.len);
        let value =
            value.map_err(|problem| fault(format!("in its chunk {region:?}, {problem}")))?;
        let view = value
            .view()
            .filter(|view| view.dtype == kind.dtype && view.shape == *region.size());
        let view = view.ok_or_else(|| {
            fault(format!(
                "its chunk is not the {} {:?} that the metadata lists, but {value}",
                kind.name,
                region.size()
            ))
        })?;
        pieces
            .entry(*number)
            .or_default()
            .extend(view.placed(*shape, region.start()).pieces);
    }
    Ok(pieces)
}
