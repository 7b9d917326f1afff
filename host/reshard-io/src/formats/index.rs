//! A Hugging Face folder: whole tensors in several files, and an index that says which is where.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;
use shardwright_config_io::input;

use super::shards;
use crate::checkpoint::Catalog;
use crate::error::{Error, Result};
use crate::safetensors::header::Header;
use crate::{Format, files};

pub(crate) const NAME: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
const MAX_BYTES: u64 = 512 << 20;

/// The tensors of each file, sorted.
fn tensors_by_file(path: &Path) -> Result<BTreeMap<String, Vec<String>>> {
    let (file, len) = files::open(path)?;
    files::start(path, &file, len)?;
    let mut limit = input::CONFIG_LIMIT;
    limit.0 = MAX_BYTES;
    let mut index = input::read_json(path, limit)?;
    let Some(Value::Object(weight_map)) = index.get_mut("weight_map").map(Value::take) else {
        return Err(Error::invalid(
            path,
            "it has no weight_map from tensors to files",
        ));
    };
    let mut by_file = BTreeMap::<_, Vec<_>>::new();
    for (tensor, file) in weight_map {
        let Value::String(file) = file else {
            return Err(Error::invalid(
                path,
                format!("it names no file for tensor {tensor:?}"),
            ));
        };
        by_file.entry(file).or_default().push(tensor);
    }
    by_file.values_mut().for_each(|names| names.sort_unstable());
    Ok(by_file)
}

pub(super) fn read(catalog: &mut Catalog, index_path: &Path) -> Result<Format> {
    for (relative, names) in tensors_by_file(index_path)? {
        let path = files::beside(index_path, &relative, &names[0])?;
        let opened =
            files::open(&path).and_then(|(file, len)| Ok((Header::read(&path, &file, len)?, file)));
        let (header, file) = opened.map_err(|error| error.while_seeking(&names[0]))?;
        if shards::holds_parts(&header) {
            let problem = format!(
                "the index lists it for the whole of tensor {:?}, but it holds one rank's shards",
                names[0]
            );
            return Err(Error::invalid(&path, problem));
        }
        let file = catalog.sources.add(&path, file, None)?;
        for name in &names {
            let absent = || {
                Error::invalid(
                    &path,
                    format!("it lacks tensor {name:?}, which the index puts here"),
                )
            };
            let entry = header.find(name).ok_or_else(absent)?;
            catalog.place_whole(file, &entry.info, entry.offset)?;
        }
        let is_listed = |name: &str| {
            names
                .binary_search_by(|listed| listed.as_str().cmp(name))
                .is_ok()
        };
        if let Some(stray) = header
            .entries
            .iter()
            .map(|entry| entry.info.name())
            .find(|name| !is_listed(name))
        {
            let count = header.entries.len() - names.len();
            catalog.notes.push(format!(
                "the index leaves out {count} of the tensors in {relative:?}, such as {stray:?}"
            ));
        }
    }
    Ok(Format::Safetensors)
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
