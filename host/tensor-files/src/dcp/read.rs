//! PyTorch's native distributed checkpoint: a pickled `.metadata` that lists chunks of `.distcp`
//! files, each a `torch.save` archive.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_reshard_math::{Dims, LayoutError, MAX_DIMS, Region, Window};

use super::read_metadata::{Metadata, Place};
use crate::error::{Context, Error, Result, invalid_tensor};
use crate::pickle::Value;
use crate::state_dict::{Catalog, Entry, Extent};
use crate::torch::file as torch_file;
use crate::torch::tensor::TorchType;
use crate::view::{Piece, View};
use crate::{files, parallel};

/// Chunks whose archives are read together. It bounds what is held before pieces share their boxes.
const BATCH: usize = 1 << 15;
/// The most chunks that one thread takes at a time.
const RUN: usize = 256;

struct Chunk {
    /// Its number in the catalog.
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
    /// The type of each tensor, by its number.
    kinds: HashMap<u32, TorchType>,
    chunks: Vec<Chunk>,
}

/// Adds the tensors and entries that these lists of chunks describe: one `.metadata`, or one for each rank.
pub fn read(catalog: &mut Catalog, paths: &[PathBuf]) -> Result<()> {
    for path in paths {
        let (metadata, stored, nesting) = Metadata::read(path)?;
        for (name, keys) in nesting.named().filter(|(_, keys)| keys.items().len() > 1) {
            catalog.state.nesting.insert(name.into(), keys.clone());
        }
        let mut reader = Reader {
            catalog,
            path,
            metadata,
            opened: HashMap::new(),
            kinds: HashMap::new(),
            chunks: Vec::new(),
        };
        for (name, entry) in stored.pairs() {
            let name = name.text().ok_or("an entry's name is not text");
            let name = name.in_file(path)?;
            match entry.class() {
                Some("BytesStorageMetadata") => reader.entry(name)?,
                _ => reader.tensor(name, entry)?,
            }
        }
        // Freed first, since the pieces take memory of their own.
        drop(stored);
        reader.place_chunks()?;
    }
    Ok(())
}

impl Reader<'_> {
    fn entry(&mut self, name: &str) -> Result<()> {
        let Some(place) = self.metadata.take_place(name, None) else {
            let problem = format!("entry {name:?} has no place in any file");
            return Err(Error::invalid(self.path, problem));
        };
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
        let fault = |problem: String| invalid_tensor(path, name, problem);
        let misfit = |error: LayoutError| invalid_tensor(path, name, error);
        let unsound = |what| fault(format!("its {what} must be at most {MAX_DIMS} numbers"));
        let properties = entry.field("properties");
        // Older versions of PyTorch pickle the properties as a dict.
        let older = properties.field("dtype").name();
        let type_name = properties.state().at(0).name().or(older);
        let type_name = type_name.unwrap_or("unknown");
        let kind = TorchType::named(type_name)
            .ok_or_else(|| fault(format!("safetensors has no type for {type_name:?}")))?;
        let size = entry.field("size").counts();
        let size = size.ok_or_else(|| unsound("size"))?;
        let shape = Dims::new(&kind.unpacked(&size, 2)).map_err(misfit)?;
        let name = Arc::from(name);
        let extent = Extent::Exactly(shape);
        let tensor = self.catalog.declare(path, &name, kind.dtype, extent)?;
        self.kinds.insert(tensor, kind);
        if kind.is_complex() {
            self.catalog.state.complex.insert(name.to_string());
        }
        for chunk in entry.field("chunks").items() {
            let lists = self.metadata.chunk(chunk);
            let lists = lists.ok_or_else(|| unsound("offsets and sizes"))?;
            let region = self.region(kind, lists).map_err(misfit)?;
            Window::new(shape, region).map_err(misfit)?;
            if region.is_empty() {
                continue;
            }
            let Some(place) = self.metadata.take_place(&name, Some(lists[0])) else {
                let problem =
                    format!("chunk {region:?} is listed twice, or has no place in any file");
                return Err(fault(problem));
            };
            let file = self.data_file(place, &name)?;
            self.chunks.push(Chunk {
                tensor,
                file,
                offsets_and_sizes: lists,
                offset: place.offset,
                len: place.len,
            });
        }
        Ok(())
    }

    fn region(&self, kind: TorchType, lists: [u32; 2]) -> Result<Region, LayoutError> {
        let [offsets, sizes] = lists.map(|number| &self.metadata.lists[number as usize]);
        Region::new(&kind.unpacked(offsets, 0), &kind.unpacked(sizes, 2))
    }

    /// The number of the file that holds all of a place.
    fn data_file(&mut self, place: Place, tensor: &str) -> Result<u32> {
        let transformed = "it is compressed or otherwise transformed, which is not supported";
        let Some(key) = place.file else {
            return Err(invalid_tensor(self.path, tensor, transformed));
        };
        let sources = &mut self.catalog.sources;
        if !self.opened.contains_key(&key) {
            let relative = &self.metadata.texts[key as usize];
            let path = files::beside(self.path, relative, tensor)?;
            let (file, len) =
                files::open_data(&path).map_err(|error| error.while_seeking(tensor))?;
            let numbers = relative.strip_prefix("__");
            let rank = numbers.and_then(|rest| rest.split('_').next()?.parse().ok());
            let file = sources.add(&path, file, rank)?;
            self.opened.insert(key, (file, len));
        }
        let (file, len) = self.opened[&key];
        if let excess @ 1.. = place.offset.saturating_add(place.len).saturating_sub(len) {
            let problem =
                format!("truncated: its chunk ends {excess} bytes past the end of the file");
            return Err(invalid_tensor(sources.path(file), tensor, problem));
        }
        Ok(file)
    }

    /// Opens each chunk's archive, a file at a time.
    fn place_chunks(mut self) -> Result<()> {
        self.chunks
            .sort_unstable_by_key(|chunk| (chunk.file, chunk.offset));
        for batch in self.chunks.chunks(BATCH) {
            let by_file = batch.chunk_by(|a, b| a.file == b.file);
            let runs = Vec::from_iter(by_file.flat_map(|chunks| chunks.chunks(RUN)));
            let found = parallel::filter_map(&runs, |run, _| self.pieces(run).map(Some))?;
            for (tensor, piece) in found.into_iter().flatten() {
                self.catalog.place(tensor, piece)?;
            }
        }
        Ok(())
    }

    /// What some chunks of one file hold, with the number of each piece's tensor.
    fn pieces(&self, chunks: &[Chunk]) -> Result<Vec<(u32, Piece)>> {
        let file = self.catalog.sources.open(chunks[0].file)?;
        let path = self.catalog.sources.path(chunks[0].file);
        let mut pieces = Vec::with_capacity(chunks.len());
        for chunk in chunks {
            let info = self.catalog.info(chunk.tensor);
            let name = info.name();
            let kind = self.kinds[&chunk.tensor];
            let region = self.region(kind, chunk.offsets_and_sizes);
            let region = region.in_tensor(name).in_file(path)?;
            let bytes = chunk.offset..chunk.offset + chunk.len;
            let value = torch_file::load(&self.catalog.sources, &file, chunk.file, bytes);
            let value = value.map_err(|problem| format!("in its chunk {region:?}, {problem}"));
            let value = value.in_tensor(name).in_file(path)?;
            let is_listed = |view: &&View| view.dtype == kind.dtype && view.shape == *region.size();
            let Some(view) = value.view().filter(is_listed) else {
                let listed = format!("{} {:?}", kind.name, region.size());
                let problem =
                    format!("its chunk is not the {listed} that the metadata lists, but {value}");
                return Err(invalid_tensor(path, name, problem));
            };
            let placed = view.placed(info.dims(), region.start()).pieces;
            pieces.extend(placed.into_iter().map(|piece| (chunk.tensor, piece)));
        }
        Ok(pieces)
    }
}
