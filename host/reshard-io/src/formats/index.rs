//! A Hugging Face folder: whole tensors in several files, and an index that says which is where.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::Value;
use shardwright_families::{is_in_prediction_module, is_tower};
use shardwright_input as input;

use crate::Catalog;
use crate::error::{Error, Result};
use crate::safetensors::header::{Entry, Header};
use crate::safetensors::shards;
use crate::{Format, files};

pub(crate) const NAME: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
/// peft loads an adapter from this one file, beside its [`ADAPTER_CONFIG`].
pub(crate) const ADAPTER_FILE: &str = "adapter_model.safetensors";
/// With the one that it loaded before safetensors.
pub(crate) const ADAPTER_FILES: [&str; 2] = [ADAPTER_FILE, "adapter_model.bin"];
pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";
const MAX_BYTES: u64 = 512 << 20;

/// The tensors of each file, sorted.
pub(super) fn tensors_by_file(path: &Path) -> Result<BTreeMap<String, Vec<String>>> {
    let (file, len) = files::open(path)?;
    files::start(path, &file, len)?;
    let mut limit = input::CONFIG_LIMIT;
    limit.0 = MAX_BYTES;
    let mut index = input::read_json(path, limit)?;
    let Some(Value::Object(weight_map)) = index.get_mut("weight_map").map(Value::take) else {
        let problem = "it has no weight_map from tensors to files";
        return Err(Error::invalid(path, problem));
    };
    let mut by_file = BTreeMap::<_, Vec<_>>::new();
    for (tensor, file) in weight_map {
        let Value::String(file) = file else {
            let problem = format!("it names no file for tensor {tensor:?}");
            return Err(Error::invalid(path, problem));
        };
        by_file.entry(file).or_default().push(tensor);
    }
    by_file.values_mut().for_each(|names| names.sort_unstable());
    Ok(by_file)
}

pub(super) fn read(catalog: &mut Catalog, index_path: &Path) -> Result<Format> {
    // transformers looks for the single file first, and `save_pretrained` leaves the other form
    // behind when a model is saved again.
    let is_by_folder = catalog.path() != index_path;
    let single = index_path.with_file_name(SINGLE_FILE);
    let by_file = tensors_by_file(index_path);
    let lists_single = matches!(&by_file, Ok(by_file) if by_file.contains_key(SINGLE_FILE));
    if is_by_folder && index_path.ends_with(NAME) && single.is_file() && !lists_single {
        catalog.notes.push(format!(
            "{NAME} is from another save, and was passed over for {SINGLE_FILE}, which is what transformers loads; \
             name the index to read it"
        ));
        return read_single(catalog, &single, None);
    }

    let by_file = by_file?;
    let mut known = HashSet::new();
    for (relative, names) in &by_file {
        let path = files::beside(index_path, relative, &names[0])?;
        let (header, file) = open(&path).map_err(|error| error.while_seeking(&names[0]))?;
        if shards::holds_parts(&header) {
            let problem = format!(
                "the index lists it for the whole of tensor {:?}, but it holds one rank's shards",
                names[0]
            );
            return Err(Error::invalid(&path, problem));
        }
        if let Some(name) = names.iter().find(|name| header.find(name).is_none()) {
            let problem = format!("it lacks tensor {name:?}, which the index puts here");
            return Err(Error::invalid(&path, problem));
        }
        let file = catalog.sources.add(&path, file, None)?;
        // transformers loads all that a listed file holds. A tensor that two hold is compared like any copy.
        for Entry { info, offset } in &header.entries {
            known.insert(info.name().into());
            catalog.place_whole(file, info, *offset)?;
        }
    }
    if is_by_folder {
        read_side_files(catalog, files::parent(index_path), known)?;
    }
    Ok(Format::Safetensors)
}

/// A folder whose model is in the one file `path`.
pub(super) fn read_single(
    catalog: &mut Catalog,
    path: &Path,
    ranks: Option<u32>,
) -> Result<Format> {
    let format = shards::read(catalog, &[path.into()], ranks)?;
    if catalog.unreadable.is_none() {
        let (header, _) = open(path)?;
        let known = header.entries.iter().map(|entry| entry.info.name().into());
        read_side_files(catalog, files::parent(path), known.collect())?;
    }
    Ok(format.into())
}

/// Whether a file says that it holds one rank's shards, whatever its name.
pub(super) fn is_one_ranks(path: &Path) -> bool {
    open(path).is_ok_and(|(header, _)| shards::format_of(&header) != shards::Contents::Whole)
}

fn open(path: &Path) -> Result<(Header, File)> {
    let (file, len) = files::open(path)?;
    Ok((Header::read(path, &file, len)?, file))
}

/// Adds the files that hold only a prediction layer or a tower which the model's `known` tensors
/// lack. Any other may be the same weights under other names, or another model, and stays a file of its own.
fn read_side_files(catalog: &mut Catalog, folder: &Path, mut known: HashSet<String>) -> Result<()> {
    let read: HashSet<PathBuf> = catalog.sources.paths().map(Path::to_owned).collect();
    for name in files::list(folder)? {
        let path = folder.join(&name);
        let is_own =
            shards::is_named_as_shard(&name) || name == ADAPTER_FILE || read.contains(&path);
        if !files::is_tensor_file(&name) || is_own {
            continue;
        }
        let is_named_so = name.split(['-', '_', '.']).any(|word| word == "mtp");
        let belongs = |entry: &Entry| {
            let tensor = entry.info.name();
            !known.contains(tensor)
                && (is_named_so || is_tower(tensor) || is_in_prediction_module(tensor))
        };
        if let Ok((header, file)) = open(&path)
            && header.entries.iter().all(belongs)
            && !shards::holds_parts(&header)
        {
            let file = catalog.sources.add(&path, file, None)?;
            for Entry { info, offset } in &header.entries {
                catalog.place_whole(file, info, *offset)?;
                known.insert(info.name().into());
            }
            catalog.notes.push(format!(
                "the tensors of {name:?} were read as part of the model"
            ));
        }
    }
    Ok(())
}

pub(crate) fn file_name(number: usize, count: usize) -> String {
    if count == 1 {
        SINGLE_FILE.into()
    } else {
        format!("model-{:05}-of-{count:05}.safetensors", number + 1)
    }
}

pub(crate) fn encode(total_size: u64, weight_map: &BTreeMap<&str, &str>) -> Vec<u8> {
    #[derive(serde::Serialize)]
    struct Written<'a> {
        metadata: BTreeMap<&'a str, u64>,
        weight_map: &'a BTreeMap<&'a str, &'a str>,
    }
    let index = Written {
        metadata: [("total_size", total_size)].into(),
        weight_map,
    };
    let mut json = serde_json::to_vec_pretty(&index).expect("maps of strings");
    json.push(b'\n');
    json
}
