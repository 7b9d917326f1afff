//! The pickled `.metadata` of a native checkpoint, which can list millions of chunks.
//!
//! Each chunk takes three Python objects. They are folded into a few numbers as they are parsed.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::files;
use crate::pickle::{self, Value};

const MAX_BYTES: u64 = 1 << 30;
/// In place of the offsets of an entry that is not a tensor, and of the file of a compressed chunk.
const NONE: u32 = u32::MAX;

/// Gives each distinct value a number.
pub struct Table<T: ?Sized> {
    numbers: HashMap<Arc<T>, u32>,
    pub values: Vec<Arc<T>>,
}

impl<T: ?Sized + Eq + Hash> Table<T>
where
    Arc<T>: Borrow<T> + for<'a> From<&'a T>,
{
    fn new() -> Self {
        Self {
            numbers: HashMap::new(),
            values: Vec::new(),
        }
    }

    fn number(&mut self, value: &T) -> u32 {
        self.numbers.get(value).copied().unwrap_or_else(|| {
            let (shared, number) = (Arc::from(value), self.values.len() as u32);
            self.values.push(shared.clone());
            self.numbers.insert(shared, number);
            number
        })
    }
}

/// Where a chunk or an entry is stored.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// A number in [`Metadata::texts`], or `None` if the data is transformed.
    pub file: Option<u32>,
    pub offset: u64,
    pub len: u64,
}

/// The numbers of a name and offsets, the number of a file, and an offset and length in it.
type Located = ([u32; 2], u32, Option<(u64, u64)>);

pub(crate) struct Metadata {
    pub texts: Table<str>,
    /// Offsets and sizes.
    pub lists: Table<[u64]>,
    /// Sorted by name and offsets. A place is taken out when its chunk is listed.
    places: Vec<Located>,
}

impl Metadata {
    /// Also returns the dicts of what is stored, and of how it was nested.
    pub fn read(path: &Path) -> Result<(Self, Value, Value)> {
        let (file, len) = files::open(path)?;
        if len > MAX_BYTES {
            return Err(Error::invalid(
                path,
                format!("it has {len} bytes, and the limit is {MAX_BYTES}"),
            ));
        }
        files::start(path, &file, len)?;
        let mut metadata = Self {
            texts: Table::new(),
            lists: Table::new(),
            places: Vec::new(),
        };
        let root = pickle::parse(&mut BufReader::with_capacity(1 << 16, file), |object| {
            Ok(metadata.fold(object))
        });
        let root = root.map_err(|problem| Error::invalid(path, problem))?;
        if root.class() != Some("Metadata") {
            return Err(Error::invalid(
                path,
                "this pickle is not the metadata of a PyTorch distributed checkpoint",
            ));
        }
        let located = root.field("storage_data").pairs();
        metadata.places.reserve_exact(located.len());
        metadata
            .places
            .extend(located.iter().filter_map(|pair| match *pair {
                (Value::Token(name, offsets, _), Value::Token(file, offset, len)) => {
                    Some(([name, offsets as u32], file, Some((offset, len))))
                }
                _ => None,
            }));
        metadata.places.sort_unstable_by_key(|place| place.0);
        Ok((
            metadata,
            root.field("state_dict_metadata").clone(),
            root.field("planner_data").clone(),
        ))
    }

    fn fold(&mut self, object: &Value) -> Option<Value> {
        let mut list = |field| {
            object
                .field(field)
                .counts()
                .map(|counts| self.lists.number(&counts))
        };
        Some(match object.class()? {
            "ChunkStorageMetadata" => Value::Token(list("offsets")?, list("sizes")?.into(), 0),
            "MetadataIndex" => {
                let offsets = list("offset").unwrap_or(NONE);
                Value::Token(
                    self.texts.number(object.field("fqn").text()?),
                    offsets.into(),
                    0,
                )
            }
            "_StorageInfo" => {
                let file = self.texts.number(object.field("relative_path").text()?);
                let is_plain = object.field("transform_descriptors").items().is_empty();
                Value::Token(
                    if is_plain { file } else { NONE },
                    object.field("offset").count()?,
                    object.field("length").count()?,
                )
            }
            // Megatron adds every rank's plan, which repeats the rest.
            "WriteItem" => Value::None,
            _ => return None,
        })
    }

    /// The numbers of a chunk's offsets and sizes in [`Metadata::lists`].
    pub fn chunk(&self, chunk: &Value) -> Option<[u32; 2]> {
        let known =
            |number: u64| (number < self.lists.values.len() as u64).then_some(number as u32);
        match *chunk {
            Value::Token(offsets, sizes, _) => Some([known(offsets.into())?, known(sizes)?]),
            _ => None,
        }
    }

    /// The place of a chunk, or with no offsets, of an entry. Each is given once.
    pub fn take_place(&mut self, name: &str, offsets: Option<u32>) -> Option<Place> {
        let key = [*self.texts.numbers.get(name)?, offsets.unwrap_or(NONE)];
        let found = self
            .places
            .binary_search_by_key(&key, |place| place.0)
            .ok()?;
        let (_, file, range) = &mut self.places[found];
        let (offset, len) = range.take()?;
        Some(Place {
            file: Some(*file).filter(|&file| (file as usize) < self.texts.values.len()),
            offset,
            len,
        })
    }
}
