//! Safetensors files without an index: our rank files, PyTorch's shards, or whole tensors.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use shardwright_reshard_math::{Region, Shape};

use super::manifest::{self, Degrees, Manifest, TorchEntry};
use crate::error::{Error, Result, shown};
use crate::files;
use crate::safetensors::header::{Entry, Header};
use crate::state_dict::{Catalog, Extent, Geometry};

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

fn format_of(header: &Header) -> Contents {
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
    let offsets = record(manifest::TORCH_KEY)
        .and_then(|json| torch_entries(json).ok())
        .unwrap_or_default();
    ours.is_some_and(|manifest| manifest.ranks > 1)
        || offsets
            .values()
            .any(|entry| entry.saved_offsets.iter().any(|&offset| offset > 0))
}

fn torch_entries(json: &str) -> serde_json::Result<HashMap<String, TorchEntry<'static>>> {
    serde_json::from_str(json)
}

/// One file, taken as it is stored.
pub fn read_alone(catalog: &mut Catalog, path: &Path) -> Result<()> {
    let (file, len) = files::open(path)?;
    let header = Header::read(path, &file, len)?;
    if format_of(&header) != Contents::Whole {
        catalog.notes.push("this file holds one rank's shards, which are taken as whole tensors; name its folder to join them".into());
    }
    let file = catalog.sources.add(path, file, None)?;
    header
        .entries
        .iter()
        .try_for_each(|entry| catalog.place_whole(file, &entry.info, entry.offset))?;
    Ok(())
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
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let torch_record = header.metadata.remove(manifest::TORCH_KEY);
        if let Some(json) = header.metadata.remove(manifest::KEY) {
            let manifest =
                Manifest::parse(&json).map_err(|problem| Error::invalid(path, problem))?;
            drop((json, torch_record));
            series.join(path, first, &manifest)?;
            let file = catalog.sources.add(path, file, Some(manifest.rank))?;
            place_ours(catalog, path, file, &header, &manifest)?;
        } else if let Some(json) = torch_record {
            let rank = number_after(&name, "shard-").and_then(|number| number.checked_sub(1));
            series.ranks.extend(rank.map(|rank| (rank, path.as_path())));
            let file = catalog.sources.add(path, file, rank)?;
            place_torch(catalog, path, file, &header, &json)?;
        } else if is_named_as_shard(&name)
            || name.starts_with("model-rank-")
            || name.starts_with("model-pp-")
        {
            return Err(Error::invalid(
                path,
                "it is named as one rank's file, but does not record where its shards belong",
            ));
        } else {
            let file = catalog.sources.add(path, file, None)?;
            header
                .entries
                .iter()
                .try_for_each(|entry| catalog.place_whole(file, &entry.info, entry.offset))?;
        }
    }
    let format = series.first.map_or(Contents::Whole, |(_, format)| format);
    catalog.missing = series
        .missing(format, expected_ranks, catalog.path())?
        .or_else(|| missing_numbered_file(paths));
    if format == Contents::TorchShards {
        // A rank with nothing to save writes no file, so a gap counts only if something is lacking.
        let last = series.ranks.keys().next_back().copied().unwrap_or(0);
        catalog.suspect = (0..last)
            .find(|rank| !series.ranks.contains_key(rank))
            .map(torch_file);
    }
    Ok(format)
}

fn stale(path: &Path, other: &Path, difference: String) -> Error {
    Error::invalid(
        path,
        format!(
            "it and {} are from different saves ({difference}); remove the stale files",
            shown(other)
        ),
    )
}

impl<'a> Series<'a> {
    fn join(&mut self, path: &'a Path, first: &Path, manifest: &Manifest<'_>) -> Result<()> {
        let save = (manifest.ranks, manifest.degrees.clone());
        let known = self.save.get_or_insert_with(|| save.clone());
        if *known != save {
            return Err(stale(
                path,
                first,
                format!(
                    "{} ranks {:?} and {} ranks {:?}",
                    save.0, save.1, known.0, known.1
                ),
            ));
        }
        match self.ranks.insert(manifest.rank, path) {
            Some(other) => {
                let tensor = manifest
                    .tensors
                    .keys()
                    .next()
                    .map(|name| format!(", and overlap in tensor {name:?}"));
                Err(stale(
                    path,
                    other,
                    format!(
                        "both are rank {}{}",
                        manifest.rank,
                        tensor.unwrap_or_default()
                    ),
                ))
            }
            None => Ok(()),
        }
    }

    fn missing(
        &self,
        format: Contents,
        expected: Option<u32>,
        folder: &Path,
    ) -> Result<Option<String>> {
        let absent = |ranks: u32| (0..ranks).find(|rank| !self.ranks.contains_key(rank));
        let seen = self.ranks.keys().next_back().map_or(0, |last| last + 1);
        let recorded = self.save.as_ref().map(|save| save.0);
        if let Some(expected) = expected
            .filter(|&expected| seen > expected || recorded.is_some_and(|ranks| ranks != expected))
        {
            let found = recorded.unwrap_or(seen);
            return Err(Error::invalid(
                folder,
                format!("it was saved by {found} ranks, not {expected}"),
            ));
        }
        Ok(match (recorded, expected) {
            (Some(ranks), _) => absent(ranks).map(|rank| manifest::file_name(rank, ranks)),
            (None, Some(ranks)) if format == Contents::TorchShards => absent(ranks).map(torch_file),
            _ => None,
        })
    }
}

fn torch_file(rank: u32) -> String {
    format!(
        "shard-{:05}-*.safetensors (rank {rank})",
        u64::from(rank) + 1
    )
}

fn number_after(name: &str, prefix: &str) -> Option<u32> {
    name.strip_prefix(prefix)?
        .split(['-', '.'])
        .next()?
        .parse()
        .ok()
}

/// A gap among files named `STEM-00001-of-00004.safetensors` whose index is gone.
fn missing_numbered_file(paths: &[PathBuf]) -> Option<String> {
    let name = paths
        .first()?
        .file_name()?
        .to_str()
        .filter(|name| !is_named_as_shard(name))?;
    let (numbered, ending) = name.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let first = number.parse::<u32>().ok()?.min(1);
    let width = number.len();
    let mut names = (first..=number_after(ending, "")?.checked_sub(1)? + first)
        .map(|n| format!("{stem}-{n:0width$}-of-{ending}"));
    names.find(|name| paths.binary_search(&paths[0].with_file_name(name)).is_err())
}

fn place_ours(
    catalog: &mut Catalog,
    path: &Path,
    file: u32,
    header: &Header,
    manifest: &Manifest<'_>,
) -> Result<()> {
    let fault = |name: &str, problem: &dyn std::fmt::Display| {
        Error::invalid(path, Error::tensor(name, problem))
    };
    if let Some(name) = manifest
        .tensors
        .keys()
        .find(|name| header.find(name).is_none())
    {
        return Err(fault(
            name,
            &"it is in the file's layout record, but not in the file",
        ));
    }
    for Entry { info, offset } in &header.entries {
        let shard = manifest
            .tensors
            .get(info.name())
            .and_then(|&number| manifest.shards.get(number));
        let shard =
            shard.ok_or_else(|| fault(info.name(), &"it is not in the file's layout record"))?;
        let tensor = catalog.declare(
            path,
            &info.shared_name(),
            info.dtype(),
            Extent::Exactly(shard.shape),
        )?;
        for block in &shard.blocks {
            let geometry = block
                .geometry(info.dims())
                .map_err(|error| fault(info.name(), &error))?;
            catalog.place(tensor, file, *offset, geometry)?;
        }
    }
    Ok(())
}

fn place_torch(
    catalog: &mut Catalog,
    path: &Path,
    file: u32,
    header: &Header,
    json: &str,
) -> Result<()> {
    let record = torch_entries(json)
        .map_err(|error| Error::invalid(path, format!("bad {}: {error}", manifest::TORCH_KEY)))?;
    for Entry { info, offset } in &header.entries {
        let fault = |problem: &dyn std::fmt::Display| {
            Error::invalid(path, Error::tensor(info.name(), problem))
        };
        let entry = record
            .get(info.name())
            .ok_or_else(|| fault(&"it has no saved offsets"))?;
        let region =
            Region::new(&entry.saved_offsets, info.shape()).map_err(|error| fault(&error))?;
        let ends = Shape::new(&region.ranges().map(|range| range.end).collect::<Vec<_>>())
            .map_err(|error| fault(&error))?;
        let extent = entry
            .global_shape
            .map_or(Extent::AtLeast(ends), Extent::Exactly);
        let tensor = catalog.declare(path, &info.shared_name(), info.dtype(), extent)?;
        catalog.place(tensor, file, *offset, Geometry::plain(region))?;
    }
    Ok(())
}
