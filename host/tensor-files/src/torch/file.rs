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

use super::tensor::{Storage, TorchType, fold, function_and_arguments};
use crate::error::{Context, Result};
use crate::files;
use crate::pickle::{self, Value};
use crate::state_dict::{Entry, Sources, StateDict};

const BIG_ENDIAN: &str = "it was saved big-endian, which is not supported";
/// The first pickle of the older form: a fixed number.
const OLD_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const MAX_PICKLE_BYTES: u64 = 1 << 30;
/// An archive this small is read with one call. Most chunks of a large job's checkpoint are.
const SMALL_BYTES: u64 = 16 << 10;
/// Of a larger one only a few headers are read, which lie far apart.
const BUFFER_BYTES: usize = 2048;

fn is_old(start: &[u8]) -> bool {
    let mut windows = start[..start.len().min(files::START_BYTES)].windows(OLD_MAGIC.len());
    start.starts_with(b"\x80") && windows.any(|bytes| bytes == OLD_MAGIC)
}

/// Whether a file starts as `torch.save` files do.
pub fn is_one(path: &Path) -> Result<bool> {
    let (file, len) = files::open(path)?;
    let start = files::start(path, &file, len)?;
    Ok(start.starts_with(files::ZIP_MAGIC) || is_old(&start))
}

/// Reads a whole file, and adds it to the sources.
pub fn open(sources: &mut Sources, path: &Path, rank: Option<u32>) -> Result<Value> {
    let (file, len) = files::open_data(path)?;
    let number = sources.add(path, file, rank)?;
    load(sources, &*sources.open(number)?, number, 0..len).in_file(path)
}

impl StateDict {
    /// The value of an entry, if there is one of this name.
    pub fn read_entry(&self, name: &str) -> Result<Option<Value>> {
        match self.state.entries.get(name) {
            None => Ok(None),
            Some(Entry::Parsed(value)) => Ok(Some(value.clone())),
            Some(&Entry::Stored { file, offset, len }) => {
                let value = load(
                    &self.sources,
                    &*self.sources.open(file)?,
                    file,
                    offset..offset + len,
                );
                let value = value.map_err(|problem| format!("entry {name:?}: {problem}"));
                value.map(Some).in_file(self.sources.path(file))
            }
        }
    }
}

/// Reads what `torch.save` wrote to a range of the source with this number, which is open as `file`.
pub fn load(
    sources: &Sources,
    file: &File,
    number: u32,
    range: Range<u64>,
) -> Result<Value, String> {
    let whole = Storage {
        file: number,
        offset: range.start,
        len: range.end - range.start,
    };
    if whole.len <= SMALL_BYTES {
        let mut bytes = vec![0; whole.len as usize];
        file.read_exact_at(&mut bytes, range.start)
            .map_err(damaged)?;
        return load_either(sources, Cursor::new(bytes), whole);
    }
    let section = Section {
        file,
        whole,
        position: 0,
    };
    load_either(
        sources,
        BufReader::with_capacity(BUFFER_BYTES, section),
        whole,
    )
}

fn damaged(error: impl Display) -> String {
    format!("it is not a sound `torch.save` archive: {error}")
}

fn lacks_storage(key: &str) -> String {
    damaged(format!("it lacks storage {key:?}"))
}

fn load_either(
    sources: &Sources,
    mut stream: impl BufRead + Seek,
    whole: Storage,
) -> Result<Value, String> {
    if is_old(stream.fill_buf().map_err(damaged)?) {
        return load_old(stream, whole);
    }
    load_zip(sources, stream, whole)
}

/// Members are taken raw, and a tensor's CRC is checked when its data is read.
fn load_zip(sources: &Sources, stream: impl Read + Seek, whole: Storage) -> Result<Value, String> {
    let mut archive = ZipArchive::new(stream).map_err(damaged)?;
    let first =
        String::from_utf8_lossy(archive.by_index_raw(0).map_err(damaged)?.name_raw()).into_owned();
    let folder = first.split('/').next().unwrap_or_default();
    let mut member = |name: &str, bytes: Option<&mut Vec<u8>>| {
        let Some(index) = archive.index_for_name(&format!("{folder}/{name}")) else {
            return Ok(None);
        };
        let mut member = archive.by_index_raw(index).map_err(damaged)?;
        let start = match (member.compression(), member.data_start()) {
            (CompressionMethod::Stored, Some(start)) => start.min(whole.len),
            _ => return Err(damaged("the data is compressed")),
        };
        let len = member.size().min(whole.len - start);
        let storage = whole.part(start, len);
        // PyTorch can be told to leave out the CRCs, and then writes zeros.
        let crc = Some(member.crc32()).filter(|&crc| crc != 0);
        if let Some(bytes) = bytes {
            if len > MAX_PICKLE_BYTES {
                return Err(format!(
                    "its {name} has {len} bytes, and the limit is {MAX_PICKLE_BYTES}"
                ));
            }
            member.read_to_end(bytes).map_err(damaged)?;
            if crc.is_some_and(|crc| crc != crc32fast::hash(bytes)) {
                return Err(damaged(format!("its {name} does not match its checksum")));
            }
        } else if let Some(crc) = crc.filter(|_| len > 0) {
            sources.expect_checksum(whole.file, storage.offset..storage.offset + len, crc);
        }
        Ok(Some(storage))
    };
    let mut order = Vec::new();
    if member("byteorder", Some(&mut order))?.is_some() && order != b"little" {
        return Err(BIG_ENDIAN.into());
    }
    let mut record = Vec::new();
    member("data.pkl", Some(&mut record))?.ok_or_else(|| damaged("it has no data.pkl"))?;
    let mut storage =
        |key: &str| member(&format!("data/{key}"), None)?.ok_or_else(|| lacks_storage(key));
    pickle::parse(&mut Cursor::new(record), |call| fold(call, &mut storage))
}

/// Five pickles: the magic number, a version, facts about the machine, the value and the keys of
/// its storages. Then each storage, after its number of elements.
fn load_old(mut stream: impl BufRead + Seek, whole: Storage) -> Result<Value, String> {
    let mut plain = || pickle::parse(&mut stream, |_| Ok(None));
    let (_magic, _version, machine) = (plain()?, plain()?, plain()?);
    if !machine.get("little_endian").is_true() {
        return Err(BIG_ENDIAN.into());
    }
    let value_start = stream.stream_position().map_err(damaged)?;
    let mut widths = HashMap::new();
    pickle::parse(&mut stream, |call| {
        if let (_, [id, ..]) = function_and_arguments(call)
            && id.argument(0).text() == Some("storage")
            && let Some(key) = id.argument(2).text()
        {
            let kind = id.argument(1).name().and_then(TorchType::of_storage);
            widths.insert(key.to_owned(), kind.map_or(1, TorchType::width));
        }
        Ok(None)
    })?;
    let keys = pickle::parse(&mut stream, |_| Ok(None))?;
    let mut at = stream.stream_position().map_err(damaged)?;
    let mut storages = HashMap::new();
    for key in keys.items() {
        let key = key.text().unwrap_or_default();
        let unused = || damaged(format!("storage {key:?} belongs to no tensor"));
        let width = widths.get(key).ok_or_else(unused)?;
        let mut elements = [0; size_of::<u64>()];
        stream.seek(SeekFrom::Start(at)).map_err(damaged)?;
        stream.read_exact(&mut elements).map_err(damaged)?;
        let start = at + elements.len() as u64;
        let len = u64::from_le_bytes(elements).saturating_mul(*width);
        storages.insert(key, whole.part(start, len));
        at = start.saturating_add(len);
        if at > whole.len {
            let problem = format!("truncated: storage {key:?} passes the end of the file");
            return Err(problem);
        }
    }
    stream.seek(SeekFrom::Start(value_start)).map_err(damaged)?;
    let mut storage = |key: &str| storages.get(key).copied().ok_or_else(|| lacks_storage(key));
    pickle::parse(&mut stream, |call| fold(call, &mut storage))
}

/// A range of a file, seen as a file of its own.
struct Section<'a> {
    file: &'a File,
    whole: Storage,
    position: u64,
}

impl Read for Section<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.position.min(self.whole.len);
        let len = (buffer.len() as u64).min(self.whole.len - start) as usize;
        let at = self.whole.offset + start;
        let read = self.file.read_at(&mut buffer[..len], at)?;
        self.position += read as u64;
        Ok(read)
    }
}

impl Seek for Section<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => self.whole.len.checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
