//! The pickled `.metadata` of a native checkpoint, which can list millions of chunks.
//!
//! Each chunk takes three Python objects. They are folded into a few numbers as they are parsed.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use crate::context::Context;
use crate::error::{Error, Result};
use crate::files;
use crate::pickle::{self, Value};

const MAX_BYTES: u64 = 1 << 30;
const BUFFER_BYTES: usize = 1 << 16;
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
            let shared = Arc::from(value);
            let number = self.values.len() as u32;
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
        let (file, len) = files::open_data(path)?;
        if len > MAX_BYTES {
            let problem = format!("it has {len} bytes, and the limit is {MAX_BYTES}");
            return Err(Error::invalid(path, problem));
        }
        let mut metadata = Self {
            texts: Table::new(),
            lists: Table::new(),
            places: Vec::new(),
        };
        let mut stream = BufReader::with_capacity(BUFFER_BYTES, file);
        let root = pickle::parse(&mut stream, |object| Ok(metadata.fold(object))).in_file(path)?;
        if root.class() != Some("Metadata") {
            let problem = "this pickle is not the metadata of a PyTorch distributed checkpoint";
            return Err(Error::invalid(path, problem));
        }
        let located = root.field("storage_data").pairs();
        let places = &mut metadata.places;
        places.reserve_exact(located.len());
        for pair in located {
            if let (Value::Token(name, offsets, _), Value::Token(file, offset, len)) = *pair {
                places.push(([name, offsets as u32], file, Some((offset, len))));
            }
        }
        places.sort_unstable_by_key(|place| place.0);
        let stored = root.field("state_dict_metadata").clone();
        Ok((metadata, stored, root.field("planner_data").clone()))
    }

    fn fold(&mut self, object: &Value) -> Option<Value> {
        let mut list = |field| Some(self.lists.number(&object.field(field).counts()?));
        let mut text = |field| Some(self.texts.number(object.field(field).text()?));
        let count = |field| object.field(field).count();
        Some(match object.class()? {
            "ChunkStorageMetadata" => Value::Token(list("offsets")?, list("sizes")?.into(), 0),
            "MetadataIndex" => Value::Token(text("fqn")?, list("offset").unwrap_or(NONE).into(), 0),
            "_StorageInfo" => {
                let file = text("relative_path")?;
                let is_plain = object.field("transform_descriptors").items().is_empty();
                let file = if is_plain { file } else { NONE };
                Value::Token(file, count("offset")?, count("length")?)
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
        let found = self.places.binary_search_by_key(&key, |place| place.0);
        let (_, file, range) = &mut self.places[found.ok()?];
        let (offset, len) = range.take()?;
        let file = Some(*file).filter(|&file| (file as usize) < self.texts.values.len());
        Some(Place { file, offset, len })
    }
}
