//! A Hugging Face folder: whole tensors in several files, and an index that says which is where.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::shards;
use crate::checkpoint::Catalog;
use crate::error::{Error, Result};
use crate::safetensors::header::Header;
use crate::{Format, files};

pub(crate) const NAME: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";
const MAX_BYTES: u64 = 512 << 20;

#[derive(Deserialize)]
struct Index {
    #[serde(deserialize_with = "tensors_by_file")]
    weight_map: BTreeMap<String, Vec<String>>,
}

/// Keeps repeated names, which a map would drop in silence.
fn tensors_by_file<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<String, Vec<String>>, D::Error> {
    struct ByFile;
    impl<'de> Visitor<'de> for ByFile {
        type Value = BTreeMap<String, Vec<String>>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object that maps tensors to files")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut files = Self::Value::new();
            while let Some((tensor, file)) = map.next_entry()? {
                files.entry(file).or_default().push(tensor);
            }
            Ok(files)
        }
    }
    deserializer.deserialize_map(ByFile)
}

pub(super) fn read(catalog: &mut Catalog, index_path: &Path) -> Result<Format> {
    let bytes = files::read(index_path, MAX_BYTES)?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let index: Index =
        serde_json::from_slice(json).map_err(|error| Error::invalid(index_path, error))?;
    drop(bytes);
    for (relative, mut names) in index.weight_map {
        names.sort_unstable();
        names.dedup();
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
