//! A `torch.save` file: a pickle whose tensors lie beside it, in a ZIP archive or, before
//! PyTorch 1.6, after it.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use zip::{CompressionMethod, ZipArchive};

use super::tensor::{self as torch_tensor, Storage, TorchType};
use crate::error::{Error, Result};
use crate::files;
use crate::pickle::{self, Value};
use crate::state_dict::Entry;
use crate::state_dict::{Sources, StateDict};

/// The first pickle of the older form: a fixed number.
const OLD_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const MAX_PICKLE_BYTES: u64 = 1 << 30;
/// An archive this small is read with one call. Most chunks of a large job's checkpoint are.
const SMALL_BYTES: u64 = 16 << 10;

fn is_old(start: &[u8]) -> bool {
    start.starts_with(b"\x80")
        && start
            .windows(OLD_MAGIC.len())
            .any(|bytes| bytes == OLD_MAGIC)
}

/// Whether a file starts as `torch.save` files do.
pub fn is_one(path: &Path) -> Result<bool> {
    let (file, len) = files::open(path)?;
    let start = files::start(path, &file, len)?;
    Ok(start.starts_with(b"PK\x03\x04") || is_old(&start))
}

/// Reads a whole file, and adds it to the sources.
pub fn open(sources: &mut Sources, path: &Path, rank: Option<u32>) -> Result<Value> {
    let (file, len) = files::open(path)?;
    files::start(path, &file, len)?;
    let number = sources.add(path, file, rank)?;
    load(&*sources.open(number)?, number, 0..len).map_err(|problem| Error::invalid(path, problem))
}

impl StateDict {
    /// The value of an entry, if there is one of this name.
    pub fn read_entry(&self, name: &str) -> Result<Option<Value>> {
        Ok(match self.state.entries.get(name) {
            None => None,
            Some(Entry::Parsed(value)) => Some(value.clone()),
            Some(&Entry::Stored { file, offset, len }) => {
                let value = load(&*self.sources.open(file)?, file, offset..offset + len);
                let value = value.map_err(|problem| {
                    Error::invalid(
                        self.sources.path(file),
                        format!("entry {name:?}: {problem}"),
                    )
                })?;
                Some(value)
            }
        })
    }
}

/// Reads what `torch.save` wrote to a range of the source with this number.
pub fn load(file: &File, number: u32, range: Range<u64>) -> Result<Value, String> {
    let whole = Storage {
        file: number,
        offset: range.start,
        len: range.end - range.start,
    };
    if whole.len <= SMALL_BYTES {
        let mut bytes = vec![0; whole.len as usize];
        file.read_exact_at(&mut bytes, range.start)
            .map_err(damaged)?;
        return load_either(Cursor::new(bytes), whole);
    }
    load_either(
        BufReader::with_capacity(
            2048,
            Section {
                file,
                range,
                position: 0,
            },
        ),
        whole,
    )
}

fn damaged(error: impl Display) -> String {
    format!("it is not a sound `torch.save` archive: {error}")
}

fn big_endian() -> String {
    "it was saved big-endian, which is not supported".into()
}

fn load_either(mut stream: impl BufRead + Seek, whole: Storage) -> Result<Value, String> {
    let start = stream.fill_buf().map_err(damaged)?;
    if is_old(&start[..start.len().min(32)]) {
        load_old(stream, whole)
    } else {
        load_zip(stream, whole)
    }
}

/// Members are taken raw, since PyTorch can be told to leave out their CRCs and never checks them.
fn load_zip(stream: impl Read + Seek, whole: Storage) -> Result<Value, String> {
    let mut archive = ZipArchive::new(stream).map_err(damaged)?;
    let first = archive
        .by_index_raw(0)
        .map_err(damaged)?
        .name_raw()
        .to_vec();
    let folder =
        String::from_utf8_lossy(first.split(|&byte| byte == b'/').next().unwrap_or_default())
            .into_owned();
    let mut member = |name: &str, bytes: Option<&mut Vec<u8>>| {
        let Some(index) = archive.index_for_name(&format!("{folder}/{name}")) else {
            return Ok(None);
        };
        let mut member = archive.by_index_raw(index).map_err(damaged)?;
        let start = member
            .data_start()
            .filter(|_| member.compression() == CompressionMethod::Stored);
        let start = start
            .ok_or_else(|| damaged("the data is compressed"))?
            .min(whole.len);
        let len = member.size().min(whole.len - start);
        if let Some(bytes) = bytes {
            if len > MAX_PICKLE_BYTES {
                return Err(format!(
                    "its {name} has {len} bytes, and the limit is {MAX_PICKLE_BYTES}"
                ));
            }
            member.read_to_end(bytes).map_err(damaged)?;
        }
        Ok(Some(Storage {
            offset: whole.offset + start,
            len,
            ..whole
        }))
    };
    let (mut order, mut record) = (Vec::new(), Vec::new());
    if member("byteorder", Some(&mut order))?.is_some() && order != b"little" {
        return Err(big_endian());
    }
    member("data.pkl", Some(&mut record))?.ok_or_else(|| damaged("it has no data.pkl"))?;
    let mut storage = |key: &str| {
        member(&format!("data/{key}"), None)?
            .ok_or_else(|| damaged(format!("it lacks storage {key:?}")))
    };
    pickle::parse(&mut Cursor::new(record), |call| {
        torch_tensor::fold(call, &mut storage)
    })
}

/// Five pickles: the magic number, a version, facts about the machine, the value and the keys of
/// its storages. Then each storage, after its number of elements.
fn load_old(mut stream: impl BufRead + Seek, whole: Storage) -> Result<Value, String> {
    let mut plain = || pickle::parse(&mut stream, |_| Ok(None));
    let (_magic, _version, machine) = (plain()?, plain()?, plain()?);
    if !machine.get("little_endian").is_true() {
        return Err(big_endian());
    }
    let value_start = stream.stream_position().map_err(damaged)?;
    let mut widths = HashMap::new();
    pickle::parse(&mut stream, |call| {
        let arguments = if call.class() == Some("_rebuild_from_type_v2") {
            call.argument(2).at(0)
        } else {
            call.argument(0)
        };
        if let (Some("storage"), Some(key)) =
            (arguments.argument(0).text(), arguments.argument(2).text())
        {
            let kind = arguments.argument(1).name().and_then(TorchType::of_storage);
            widths.insert(key.to_owned(), kind.map_or(1, TorchType::width));
        }
        Ok(None)
    })?;
    let keys = pickle::parse(&mut stream, |_| Ok(None))?;
    let (mut at, mut storages) = (stream.stream_position().map_err(damaged)?, HashMap::new());
    for key in keys
        .items()
        .iter()
        .map(|key| key.text().unwrap_or_default())
    {
        let width = widths
            .get(key)
            .ok_or_else(|| damaged(format!("storage {key:?} belongs to no tensor")))?;
        let mut elements = [0; 8];
        stream
            .seek(SeekFrom::Start(at))
            .and_then(|_| stream.read_exact(&mut elements))
            .map_err(damaged)?;
        let len = u64::from_le_bytes(elements).saturating_mul(*width);
        storages.insert(
            key,
            Storage {
                offset: whole.offset + at + 8,
                len,
                ..whole
            },
        );
        at = (at + 8).saturating_add(len);
        if at > whole.len {
            return Err(format!(
                "truncated: storage {key:?} passes the end of the file"
            ));
        }
    }
    stream.seek(SeekFrom::Start(value_start)).map_err(damaged)?;
    let mut storage = |key: &str| {
        storages
            .get(key)
            .copied()
            .ok_or_else(|| damaged(format!("it lacks storage {key:?}")))
    };
    pickle::parse(&mut stream, |call| torch_tensor::fold(call, &mut storage))
}

/// A range of a file, seen as a file of its own.
struct Section<'a> {
    file: &'a File,
    range: Range<u64>,
    position: u64,
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let at = self
            .range
            .start
            .saturating_add(self.position)
            .min(self.range.end);
        let len = (buffer.len() as u64).min(self.range.end - at) as usize;
        let read = self.file.read_at(&mut buffer[..len], at)?;
        self.position += read as u64;
        Ok(read)
    }
}

impl Seek for Section<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => (self.range.end - self.range.start).checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
