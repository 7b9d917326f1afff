//! The pickled `.metadata` of a native checkpoint, which can list millions of chunks.
//!
//! Each chunk takes three Python objects. They are folded into a few numbers as they are parsed.

use std::hash::Hash;
use std::io::BufReader;
use std::path::Path;

use indexmap::IndexSet;

use crate::error::{Context, Error, Result};
use crate::files;
use crate::pickle::{self, Value};

const MAX_BYTES: u64 = 1 << 30;
const BUFFER_BYTES: usize = 1 << 16;
/// In place of the offsets of an entry that is not a tensor, and of the file of a compressed chunk.
const NONE: u32 = u32::MAX;

/// The number of a value in a table, which gains it if it is new.
fn number<T: ?Sized + Eq + Hash>(table: &mut IndexSet<Box<T>>, value: &T) -> u32
where
    Box<T>: for<'a> From<&'a T>,
{
    let known = table.get_index_of(value);
    known.unwrap_or_else(|| table.insert_full(value.into()).0) as u32
}

/// Where a chunk or an entry is stored.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    /// A number in [`Metadata::texts`], or `None` if the data is transformed.
    pub file: Option<u32>,
    pub offset: u64,
    pub len: u64,
}

#[derive(Default)]
pub(crate) struct Metadata {
    pub texts: IndexSet<Box<str>>,
    /// Offsets and sizes.
    pub lists: IndexSet<Box<[u64]>>,
    /// By the numbers of a name and offsets, sorted. A place is taken out when its chunk is listed.
    places: Vec<([u32; 2], Option<Place>)>,
}

impl Metadata {
    /// Also returns the dicts of what is stored, and of how it was nested.
    pub fn read(path: &Path) -> Result<(Self, Value, Value)> {
        let (file, len) = files::open_data(path)?;
        if len > MAX_BYTES {
            let problem = format!("it has {len} bytes, and the limit is {MAX_BYTES}");
            return Err(Error::invalid(path, problem));
        }
        let mut metadata = Self::default();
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
                let file = Some(file).filter(|&file| (file as usize) < metadata.texts.len());
                places.push(([name, offsets as u32], Some(Place { file, offset, len })));
            }
        }
        places.sort_unstable_by_key(|place| place.0);
        let stored = root.field("state_dict_metadata").clone();
        Ok((metadata, stored, root.field("planner_data").clone()))
    }

    fn fold(&mut self, object: &Value) -> Option<Value> {
        let mut list = |field| Some(number(&mut self.lists, &object.field(field).counts()?));
        let mut text = |field| Some(number(&mut self.texts, object.field(field).text()?));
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
        let known = |number: u64| (number < self.lists.len() as u64).then_some(number as u32);
        match *chunk {
            Value::Token(offsets, sizes, _) => Some([known(offsets.into())?, known(sizes)?]),
            _ => None,
        }
    }

    /// The place of a chunk, or with no offsets, of an entry. Each is given once.
    pub fn take_place(&mut self, name: &str, offsets: Option<u32>) -> Option<Place> {
        let name = self.texts.get_index_of(name)? as u32;
        let key = [name, offsets.unwrap_or(NONE)];
        let found = self.places.binary_search_by_key(&key, |place| place.0);
        self.places[found.ok()?].1.take()
    }
}
