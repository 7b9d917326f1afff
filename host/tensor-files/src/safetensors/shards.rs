//! Safetensors files without an index: our rank files, PyTorch's shards, or whole tensors.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use shardwright_reshard_math::{Dims, Region};

use super::header::{Entry, Header};
use super::manifest::{self, Degrees, Manifest, TorchEntry};
use crate::error::{Context, Error, Result, invalid_tensor, shown};
use crate::files;
use crate::state_dict::{Catalog, Extent};
use crate::view::Piece;

/// What the safetensors files of a folder hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    /// Whole tensors.
    Whole,
    /// One rank's shards each, with our manifest.
    RankFiles,
    /// The shards of a PyTorch distributed checkpoint.
    TorchShards,
}

impl std::fmt::Display for Contents {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Whole => "whole tensors in safetensors",
            Self::RankFiles => "Shardwright rank files",
            Self::TorchShards => "a PyTorch distributed checkpoint in safetensors",
        })
    }
}

/// Whether a file is named as one rank's, by us or by PyTorch.
pub fn is_named_as_shard(name: &str) -> bool {
    name.starts_with("rank-") || name.starts_with("shard-")
}

/// What a file says that it holds.
pub fn format_of(header: &Header) -> Contents {
    if header.metadata.contains_key(manifest::KEY) {
        Contents::RankFiles
    } else if header.metadata.contains_key(manifest::TORCH_KEY) {
        Contents::TorchShards
    } else {
        Contents::Whole
    }
}

/// Whether the file itself says that some tensor in it is not whole.
pub fn holds_parts(header: &Header) -> bool {
    let record = |key| header.metadata.get(key);
    let ours = record(manifest::KEY).and_then(|json| Manifest::parse(json).ok());
    let torch = record(manifest::TORCH_KEY).and_then(|json| torch_entries(json).ok());
    let is_part = |entry: &TorchEntry<'_>| entry.saved_offsets.iter().any(|&offset| offset > 0);
    ours.is_some_and(|manifest| manifest.ranks > 1)
        || torch.is_some_and(|entries| entries.values().any(is_part))
}

fn torch_entries(json: &str) -> serde_json::Result<HashMap<String, TorchEntry<'static>>> {
    serde_json::from_str(json)
}

/// One file, taken as it is stored.
pub fn read_alone(catalog: &mut Catalog, path: &Path) -> Result<()> {
    let (file, len) = files::open(path)?;
    let header = Header::read(path, &file, len)?;
    if format_of(&header) != Contents::Whole {
        let note = "this file holds one rank's shards, which are taken as whole tensors; \
                    name its folder to join them";
        catalog.notes.push(note.into());
    }
    let file = catalog.sources.add(path, file, None)?;
    place_whole(catalog, file, &header)
}

/// What the files read so far say about the set that they belong to.
#[derive(Default)]
struct Series<'a> {
    /// The first file, which the others must resemble.
    first: Option<(&'a Path, Contents)>,
    save: Option<(u32, Degrees)>,
    ranks: BTreeMap<u32, &'a Path>,
}

/// Adds the tensors of files that are all of one kind. `ranks` is how many saved them, if that is known.
pub fn read(
    catalog: &mut Catalog,
    paths: &[PathBuf],
    expected_ranks: Option<u32>,
) -> Result<Contents> {
    let mut series = Series::default();
    for path in paths {
        let (file, len) = files::open(path)?;
        let mut header = match Header::read(path, &file, len) {
            Ok(header) => header,
            Err(error) => {
                catalog.unreadable.get_or_insert(error);
                continue;
            }
        };
        let format = format_of(&header);
        let (first, first_format) = *series.first.get_or_insert((path, format));
        if format != first_format {
            return Err(stale(path, first, format!("{format} and {first_format}")));
        }
        let name = files::name_of(path);
        let torch_record = header.metadata.remove(manifest::TORCH_KEY);
        if let Some(json) = header.metadata.remove(manifest::KEY) {
            let manifest = Manifest::parse(&json).in_file(path)?;
            // Each may be tens of megabytes.
            drop((json, torch_record));
            series.join(path, first, &manifest)?;
            let file = catalog.sources.add(path, file, Some(manifest.rank))?;
            place_ours(catalog, file, &header, &manifest)?;
        } else if let Some(json) = torch_record {
            let rank = number_after(&name, "shard-").and_then(|number| number.checked_sub(1));
            series.ranks.extend(rank.map(|rank| (rank, path.as_path())));
            let file = catalog.sources.add(path, file, rank)?;
            place_torch(catalog, file, &header, &json)?;
        } else if is_named_as_shard(&name)
            || name.starts_with("model-rank-")
            || name.starts_with("model-pp-")
        {
            let problem =
                "it is named as one rank's file, but does not record where its shards belong";
            return Err(Error::invalid(path, problem));
        } else {
            let file = catalog.sources.add(path, file, None)?;
            place_whole(catalog, file, &header)?;
        }
    }
    let format = series.first.map_or(Contents::Whole, |(_, format)| format);
    let missing = series.missing(format, expected_ranks);
    let missing = missing.in_file(catalog.path())?;
    catalog.missing = missing.or_else(|| missing_numbered_file(paths));
    if format == Contents::TorchShards {
        // A rank with nothing to save writes no file, so a gap counts only if something is lacking.
        catalog.suspect = series.first_absent(series.seen()).map(torch_file);
    }
    Ok(format)
}

fn stale(path: &Path, other: &Path, difference: String) -> Error {
    let other = shown(other);
    let problem =
        format!("it and {other} are from different saves ({difference}); remove the stale files");
    Error::invalid(path, problem)
}

impl<'a> Series<'a> {
    fn join(&mut self, path: &'a Path, first: &Path, manifest: &Manifest<'_>) -> Result<()> {
        let save = (manifest.ranks, manifest.degrees.clone());
        let known = self.save.get_or_insert_with(|| save.clone());
        if *known != save {
            let [ours, theirs] =
                [&save, known].map(|(ranks, degrees)| format!("{ranks} ranks {degrees:?}"));
            return Err(stale(path, first, format!("{ours} and {theirs}")));
        }
        if let Some(other) = self.ranks.insert(manifest.rank, path) {
            let mut difference = format!("both are rank {}", manifest.rank);
            if let Some(name) = manifest.tensors.keys().next() {
                difference += &format!(", and overlap in tensor {name:?}");
            }
            return Err(stale(path, other, difference));
        }
        Ok(())
    }

    /// How many ranks there must be, to judge by the highest one.
    fn seen(&self) -> u32 {
        self.ranks.keys().next_back().map_or(0, |last| last + 1)
    }

    fn first_absent(&self, ranks: u32) -> Option<u32> {
        (0..ranks).find(|rank| !self.ranks.contains_key(rank))
    }

    /// The name of a file that the series lacks.
    fn missing(&self, format: Contents, expected: Option<u32>) -> Result<Option<String>, String> {
        let recorded = self.save.as_ref().map(|save| save.0);
        let found = recorded.unwrap_or(self.seen());
        if let Some(expected) = expected
            && (found > expected || (found < expected && recorded.is_some()))
        {
            return Err(format!("it was saved by {found} ranks, not {expected}"));
        }
        let Some(ranks) = recorded.or(expected) else {
            return Ok(None);
        };
        Ok(match (format, self.first_absent(ranks)) {
            (Contents::RankFiles, Some(rank)) => Some(manifest::file_name(rank, ranks)),
            (Contents::TorchShards, Some(rank)) => Some(torch_file(rank)),
            _ => None,
        })
    }
}

fn torch_file(rank: u32) -> String {
    let number = u64::from(rank) + 1;
    format!("shard-{number:05}-*.safetensors (rank {rank})")
}

fn number_after(name: &str, prefix: &str) -> Option<u32> {
    let rest = name.strip_prefix(prefix)?;
    rest.split(['-', '.']).next()?.parse().ok()
}

/// A gap among files named `STEM-00001-of-00004.safetensors` whose index is gone.
fn missing_numbered_file(paths: &[PathBuf]) -> Option<String> {
    let name = paths.first()?.file_name()?.to_str();
    let name = name.filter(|name| !is_named_as_shard(name))?;
    let (numbered, ending) = name.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let first = number.parse::<u32>().ok()?.min(1);
    let last = number_after(ending, "")?.checked_sub(1)? + first;
    let width = number.len();
    let mut names = (first..=last).map(|n| format!("{stem}-{n:0width$}-of-{ending}"));
    names.find(|name| paths.binary_search(&paths[0].with_file_name(name)).is_err())
}

fn place_whole(catalog: &mut Catalog, file: u32, header: &Header) -> Result<()> {
    let mut entries = header.entries.iter();
    entries.try_for_each(|entry| catalog.place_whole(file, &entry.info, entry.offset))
}

fn place_ours(catalog: &mut Catalog, file: u32, header: &Header, record: &Manifest) -> Result<()> {
    let path = &catalog.sources.path(file).to_owned();
    let mut recorded = record.tensors.keys();
    if let Some(name) = recorded.find(|name| header.find(name).is_none()) {
        let problem = "it is in the file's layout record, but not in the file";
        return Err(invalid_tensor(path, name, problem));
    }
    for array in &header.entries {
        let name = array.info.shared_name();
        let number = record.tensors.get(&**name);
        let Some(shard) = number.and_then(|&number| record.shards.get(number)) else {
            let problem = "it is not in the file's layout record";
            return Err(invalid_tensor(path, name, problem));
        };
        let tensor =
            catalog.declare(path, name, array.info.dtype(), Extent::Exactly(shard.shape))?;
        for block in &shard.blocks {
            let piece = block.piece(file, array).in_tensor(name).in_file(path)?;
            catalog.place(tensor, piece)?;
        }
    }
    Ok(())
}

fn place_torch(catalog: &mut Catalog, file: u32, header: &Header, json: &str) -> Result<()> {
    let path = &catalog.sources.path(file).to_owned();
    let damaged = |error| Error::invalid(path, format!("bad {}: {error}", manifest::TORCH_KEY));
    let record = torch_entries(json).map_err(damaged)?;
    for Entry { info, offset } in &header.entries {
        let Some(entry) = record.get(info.name()) else {
            return Err(invalid_tensor(path, info.name(), "it has no saved offsets"));
        };
        let fault = |error| invalid_tensor(path, info.name(), error);
        let region = Region::new(&entry.saved_offsets, info.shape()).map_err(fault)?;
        let ends = Vec::from_iter(region.ranges().map(|range| range.end));
        let at_least = Extent::AtLeast(Dims::new(&ends).map_err(fault)?);
        let extent = entry.global_shape.map_or(at_least, Extent::Exactly);
        let tensor = catalog.declare(path, info.shared_name(), info.dtype(), extent)?;
        catalog.place(tensor, Piece::of_array(file, info, *offset, &region))?;
    }
    Ok(())
}
