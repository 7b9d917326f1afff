//! Reading and writing headers. Everything after this module trusts what it has checked.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::de::{self, MapAccess, Visitor};
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer as _, Serialize, Serializer as _};
use shardwright_reshard_math::Dims;

use crate::error::{At, Context, Error, Result};
use crate::{Dtype, TensorInfo, files};

/// The format's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A file starts with the length of its header, in this many bytes.
const LENGTH_BYTES: u64 = 8;
/// The header is padded so that the data suits the widest type.
const ALIGNMENT: u64 = 8;
const METADATA_KEY: &str = "__metadata__";

pub(crate) type Metadata = BTreeMap<String, String>;

/// One tensor of a file.
#[derive(Debug)]
pub struct Entry {
    /// Its name, type and shape.
    pub info: TensorInfo,
    /// From the start of the file, once the header is checked.
    pub offset: u64,
}

/// A file's header, once it is checked.
#[derive(Debug, Default)]
pub struct Header {
    /// Sorted by name.
    pub entries: Vec<Entry>,
    pub(crate) metadata: Metadata,
}

#[derive(Serialize, Deserialize)]
struct Fields {
    dtype: Dtype,
    shape: Dims,
    data_offsets: [u64; 2],
}

impl Fields {
    fn into_entry(self, name: &str) -> Result<Entry> {
        let Self { dtype, shape, .. } = self;
        let [offset, end] = self.data_offsets;
        let info = TensorInfo::with_shape(name.into(), dtype, shape)?;
        let bytes = info.bytes();
        if end.checked_sub(offset) != Some(bytes) {
            let problem = format!(
                "{dtype} {shape:?} takes {bytes} bytes, but its offsets are [{offset}, {end}]"
            );
            return Err(Error::tensor(name, problem));
        }
        Ok(Entry { info, offset })
    }
}

/// Takes entries one at a time, so that repeated names are seen and no JSON tree is built.
struct HeaderVisitor;

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = Header;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object that maps names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Header, A::Error> {
        let mut header = Header::default();
        let mut has_metadata = false;
        while let Some(name) = map.next_key::<String>()? {
            if name != METADATA_KEY {
                let fields = map.next_value::<Fields>().in_tensor(&name);
                let entry = fields.and_then(|fields| fields.into_entry(&name));
                header.entries.push(entry.map_err(de::Error::custom)?);
                continue;
            }
            header.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            if has_metadata {
                return Err(de::Error::duplicate_field(METADATA_KEY));
            }
            has_metadata = true;
        }
        Ok(header)
    }
}

impl Header {
    /// Reads and checks the header of a file of `file_len` bytes.
    pub fn read(path: &Path, mut file: &File, file_len: u64) -> Result<Self> {
        let json_len = read_length(path, file, file_len)?;
        // Streamed, since the header of 100,000 tensors would otherwise double the peak memory.
        file.seek(SeekFrom::Start(LENGTH_BYTES)).at(path)?;
        let mut parser = serde_json::Deserializer::from_reader(BufReader::new(file.take(json_len)));
        let damaged = |error| Error::invalid(path, format!("bad safetensors header: {error}"));
        let mut header = parser.deserialize_map(HeaderVisitor).map_err(damaged)?;
        parser.end().map_err(damaged)?;
        let data_start = LENGTH_BYTES + json_len;
        header.place(data_start, file_len).in_file(path)?;
        Ok(header)
    }

    /// Checks that the tensors tile the data, and makes their offsets absolute.
    fn place(&mut self, data_start: u64, file_len: u64) -> Result<(), String> {
        let data_len = file_len - data_start;
        let entries = &mut self.entries;
        entries.sort_unstable_by_key(|entry| (entry.offset, entry.info.bytes()));
        let mut end = 0;
        let mut previous = "";
        for Entry { info, offset } in entries.iter_mut() {
            let name = info.name();
            if *offset != end {
                return Err(match offset.checked_sub(end) {
                    Some(gap) => format!("{gap} bytes before tensor {name:?} belong to no tensor"),
                    None => format!("the data of tensor {name:?} overlaps that of {previous:?}"),
                });
            }
            end += info.bytes();
            if let excess @ 1.. = end.saturating_sub(data_len) {
                return Err(format!(
                    "truncated: tensor {name:?} ends {excess} bytes past the end of the file"
                ));
            }
            *offset += data_start;
            previous = name;
        }
        if let rest @ 1.. = data_len - end {
            return Err(format!("{rest} bytes follow the last tensor, {previous:?}"));
        }
        entries.sort_unstable_by(|a, b| a.info.name().cmp(b.info.name()));
        let is_repeat = |pair: &&[Entry]| pair[0].info.name() == pair[1].info.name();
        match entries.windows(2).find(is_repeat) {
            Some(pair) => Err(format!("tensor {:?} is listed twice", pair[0].info.name())),
            None => Ok(()),
        }
    }

    /// The tensor of this name.
    pub fn find(&self, name: &str) -> Option<&Entry> {
        let by_name = |entry: &Entry| entry.info.name().cmp(name);
        Some(&self.entries[self.entries.binary_search_by(by_name).ok()?])
    }
}

fn read_length(path: &Path, file: &File, file_len: u64) -> Result<u64> {
    let start = files::start(path, file, file_len)?;
    let problem = match start.first_chunk().map(|field| u64::from_le_bytes(*field)) {
        None => format!("truncated: {file_len} bytes cannot hold a safetensors header"),
        Some(len) if len <= MAX_HEADER_BYTES.min(file_len - LENGTH_BYTES) => return Ok(len),
        Some(len) if len <= MAX_HEADER_BYTES => {
            format!("truncated: the header takes {len} bytes and the file has {file_len}")
        }
        Some(_) if start.starts_with(files::ZIP_MAGIC) => {
            "this is a ZIP archive, such as `torch.save` writes, and not a safetensors file".into()
        }
        Some(_) if start.starts_with(b"GGUF") => {
            "this is a GGUF file, which is not read; convert the model that it was made from".into()
        }
        Some(_) if start.starts_with(b"\x89HDF") => {
            "this is an HDF5 file, which is not read".into()
        }
        Some(_) if start.starts_with(b"\x93NUMPY") => {
            "this is a NumPy file, which is not read".into()
        }
        Some(len) => format!(
            "not a safetensors file: its header would take {len} bytes, and the limit is {MAX_HEADER_BYTES}"
        ),
    };
    Err(Error::invalid(path, problem))
}

/// Sorting by this puts wide types first, which keeps every tensor aligned.
pub(crate) fn alignment_order(dtype: Dtype) -> impl Ord {
    std::cmp::Reverse(dtype.size().bits())
}

/// Starts a new file with the header for tensors whose data follows in this order, and returns
/// the offset of that data.
pub fn write(
    path: &Path,
    file: &impl FileExt,
    metadata: &Metadata,
    tensors: impl Iterator<Item = TensorInfo>,
) -> Result<u64> {
    let mut out = BufWriter::new(files::Appender::new(file, LENGTH_BYTES));
    write_json(&mut out, metadata, tensors).at(path)?;
    out.flush().at(path)?;
    let end = out.get_ref().offset;
    let data_start = end.next_multiple_of(ALIGNMENT);
    let len = data_start - LENGTH_BYTES;
    if len > MAX_HEADER_BYTES {
        let problem =
            format!("its header would take {len} bytes, and the limit is {MAX_HEADER_BYTES}");
        return Err(Error::invalid(path, problem));
    }
    let padding = b" ".repeat((data_start - end) as usize);
    file.write_all_at(&padding, end).at(path)?;
    file.write_all_at(&len.to_le_bytes(), 0).at(path)?;
    Ok(data_start)
}

fn write_json(
    out: &mut impl Write,
    metadata: &Metadata,
    tensors: impl Iterator<Item = TensorInfo>,
) -> io::Result<()> {
    let mut json = serde_json::Serializer::new(out);
    let mut map = json.serialize_map(None)?;
    map.serialize_entry(METADATA_KEY, metadata)?;
    let mut start = 0u64;
    for tensor in tensors {
        if tensor.name() == METADATA_KEY {
            let problem = format!("no tensor may be named {METADATA_KEY}");
            return Err(io::Error::other(problem));
        }
        // No file system goes past `i64`, and this leaves room to add the header's length.
        let end = start.saturating_add(tensor.bytes());
        i64::try_from(end).map_err(|_| io::ErrorKind::FileTooLarge)?;
        let fields = Fields {
            dtype: tensor.dtype(),
            shape: tensor.dims(),
            data_offsets: [start, end],
        };
        map.serialize_entry(tensor.name(), &fields)?;
        start = end;
    }
    Ok(map.end()?)
}

/// What Transformers expects of a PyTorch file.
pub fn pytorch_metadata() -> Metadata {
    Metadata::from([("format".into(), "pt".into())])
}
