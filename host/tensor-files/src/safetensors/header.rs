//! Reading and writing headers. Everything after this module trusts what it has checked.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer as _, Serialize};
use shardwright_reshard_math::Shape;

use crate::error::{At, Error, Result};
use crate::{Dtype, TensorInfo, files};

/// The format's own limit.
pub const MAX_HEADER_BYTES: u64 = 100_000_000;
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
    shape: Shape,
    data_offsets: [u64; 2],
}

/// Takes entries one at a time, so that repeated names are seen and no JSON tree is built.
struct HeaderVisitor;

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = Header;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object that maps names to tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Header, A::Error> {
        let (mut entries, mut metadata) = (Vec::new(), None);
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                if metadata
                    .replace(map.next_value::<Option<Metadata>>()?)
                    .is_some()
                {
                    return Err(de::Error::duplicate_field(METADATA_KEY));
                }
                continue;
            }
            let fault =
                |problem: &dyn fmt::Display| de::Error::custom(Error::tensor(&name, problem));
            let Fields {
                dtype,
                shape,
                data_offsets: [start, end],
            } = map.next_value().map_err(|error| fault(&error))?;
            let info = TensorInfo::with_shape(name.as_str().into(), dtype, shape)
                .map_err(de::Error::custom)?;
            if end.checked_sub(start) != Some(info.bytes()) {
                let bytes = info.bytes();
                return Err(fault(&format!(
                    "{dtype} {shape:?} takes {bytes} bytes, but its offsets are [{start}, {end}]"
                )));
            }
            entries.push(Entry {
                info,
                offset: start,
            });
        }
        Ok(Header {
            entries,
            metadata: metadata.flatten().unwrap_or_default(),
        })
    }
}

impl Header {
    /// Reads and checks the header of a file of `file_len` bytes.
    pub fn read(path: &Path, mut file: &File, file_len: u64) -> Result<Self> {
        let json_len = read_length(path, file, file_len)?;
        // Streamed, since the header of 100,000 tensors would otherwise double the peak memory.
        file.seek(SeekFrom::Start(8)).at(path)?;
        let mut parser = serde_json::Deserializer::from_reader(BufReader::new(file.take(json_len)));
        let parsed = parser
            .deserialize_map(HeaderVisitor)
            .and_then(|header| parser.end().map(|()| header));
        let mut header = parsed
            .map_err(|error| Error::invalid(path, format!("bad safetensors header: {error}")))?;
        header
            .place(8 + json_len, file_len)
            .map_err(|problem| Error::invalid(path, problem))?;
        Ok(header)
    }

    /// Checks that the tensors tile the data, and makes their offsets absolute.
    fn place(&mut self, data_start: u64, file_len: u64) -> Result<(), String> {
        let data_len = file_len - data_start;
        self.entries
            .sort_unstable_by_key(|entry| (entry.offset, entry.info.bytes()));
        let (mut end, mut previous) = (0, "");
        for Entry { info, offset } in &mut self.entries {
            let name = info.name();
            if *offset < end {
                return Err(format!(
                    "the data of tensor {name:?} overlaps that of {previous:?}"
                ));
            } else if *offset > end {
                return Err(format!(
                    "{} bytes before tensor {name:?} belong to no tensor",
                    *offset - end
                ));
            }
            (end, previous) = (*offset + info.bytes(), name);
            if end > data_len {
                return Err(format!(
                    "truncated: tensor {name:?} ends {} bytes past the end of the file",
                    end - data_len
                ));
            }
            *offset += data_start;
        }
        if end < data_len {
            return Err(format!(
                "{} bytes follow the last tensor, {previous:?}",
                data_len - end
            ));
        }
        self.entries
            .sort_unstable_by(|a, b| a.info.shared_name().cmp(&b.info.shared_name()));
        match self
            .entries
            .windows(2)
            .find(|pair| pair[0].info.shared_name() == pair[1].info.shared_name())
        {
            Some(pair) => Err(format!("tensor {:?} is listed twice", pair[0].info.name())),
            None => Ok(()),
        }
    }

    /// The tensor of this name.
    pub fn find(&self, name: &str) -> Option<&Entry> {
        self.entries
            .binary_search_by(|entry| entry.info.name().cmp(name))
            .ok()
            .map(|found| &self.entries[found])
    }
}

fn read_length(path: &Path, file: &File, file_len: u64) -> Result<u64> {
    let start = files::start(path, file, file_len)?;
    let problem = match start.first_chunk().map(|field| u64::from_le_bytes(*field)) {
        None => format!("truncated: {file_len} bytes cannot hold a safetensors header"),
        Some(len) if len <= MAX_HEADER_BYTES.min(file_len - 8) => return Ok(len),
        Some(len) if len <= MAX_HEADER_BYTES => {
            format!("truncated: the header takes {len} bytes and the file has {file_len}")
        }
        Some(_) if start.starts_with(b"PK\x03\x04") => {
            "this is a ZIP archive, such as `torch.save` writes, and not a safetensors file".into()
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
    file: &File,
    metadata: &Metadata,
    tensors: impl Iterator<Item = TensorInfo>,
) -> Result<u64> {
    let mut out = BufWriter::new(file);
    out.write_all(&[0; 8])
        .and_then(|()| write_json(&mut out, metadata, tensors))
        .at(path)?;
    let end = out.stream_position().at(path)?;
    let len = end.next_multiple_of(8) - 8;
    if len > MAX_HEADER_BYTES {
        return Err(Error::invalid(
            path,
            format!("its header would take {len} bytes, and the limit is {MAX_HEADER_BYTES}"),
        ));
    }
    file.write_all_at(&[b' '; 8][..(8 + len - end) as usize], end)
        .at(path)?;
    file.write_all_at(&len.to_le_bytes(), 0).at(path)?;
    Ok(8 + len)
}

fn write_json(
    out: &mut impl Write,
    metadata: &Metadata,
    tensors: impl Iterator<Item = TensorInfo>,
) -> io::Result<()> {
    write!(out, "{{\"{METADATA_KEY}\":")?;
    serde_json::to_writer(&mut *out, metadata)?;
    let mut start = 0u64;
    for tensor in tensors {
        if tensor.name() == METADATA_KEY {
            return Err(io::Error::other(format!(
                "no tensor may be named {METADATA_KEY}"
            )));
        }
        // No file system goes past `i64`, and this leaves room to add the header's length.
        let end = start
            .checked_add(tensor.bytes())
            .filter(|&end| i64::try_from(end).is_ok());
        let end = end.ok_or(io::ErrorKind::FileTooLarge)?;
        out.write_all(b",")?;
        serde_json::to_writer(&mut *out, tensor.name())?;
        out.write_all(b":")?;
        serde_json::to_writer(
            &mut *out,
            &Fields {
                dtype: tensor.dtype(),
                shape: tensor.dims(),
                data_offsets: [start, end],
            },
        )?;
        start = end;
    }
    out.write_all(b"}")
}

/// What Transformers expects of a PyTorch file.
pub fn pytorch_metadata() -> Metadata {
    Metadata::from([("format".into(), "pt".into())])
}
