//! Writing `torch.save` archives.
//!
//! The place of every byte follows from the value alone, so threads can write tensors side by
//! side. The ZIP's headers, which hold their checksums, are written last.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::StateDict;
use crate::error::{At, Result};
use crate::files::ZIP_MAGIC;
use crate::pickle::{Array, Pickler, Value};
use crate::publish::{FileWriter, Target};
use crate::state_dict::Buffers;
use crate::torch::tensor::TorchType;
use crate::view::row_major;

/// PyTorch aligns data so that it can be mapped into memory.
const ALIGNMENT: u64 = 64;
const LOCAL_HEADER_BYTES: u64 = 30;
/// More than any member's two headers and padding.
const MAX_OVERHEAD_BYTES: u64 = 256;
const MAX_ARCHIVE_BYTES: u64 = 1 << 62;
/// An extra field of a header starts with its tag and its length.
const FIELD_HEAD_BYTES: u64 = 4;
/// The versions of ZIP that a reader needs.
const ZIP: u64 = 20;
const ZIP64: u64 = 45;

struct Member {
    name: String,
    header: u64,
    data: u64,
    len: u64,
}

/// Where each byte of an archive goes.
pub struct Archive {
    /// The contents of the first members, which are no tensors.
    small: [Vec<u8>; 3],
    /// Its tensors.
    pub arrays: Vec<Arc<Array>>,
    members: Vec<Member>,
    /// Whether sizes and offsets need ZIP64.
    is_large: bool,
}

/// The call that rebuilds a contiguous tensor from the storage with this key.
fn rebuild(array: &Array, key: usize) -> io::Result<Value> {
    let kind = TorchType::of(array.dtype, array.is_complex).map_err(io::Error::other)?;
    let sizes = kind.packed(&array.shape);
    let elements: u64 = sizes.iter().product();
    let (function, class, len) = if kind.storage.is_empty() {
        let class = Value::global("torch.storage", "UntypedStorage");
        ("_rebuild_tensor_v3", class, elements * kind.width())
    } else {
        let class = Value::global("torch", kind.storage);
        ("_rebuild_tensor_v2", class, elements)
    };
    let mut arguments = vec![
        Value::persistent(Value::tuple([
            "storage".into(),
            class,
            key.to_string().as_str().into(),
            "cpu".into(),
            len.into(),
        ])),
        Value::Int(0),
        Value::of_counts(&sizes),
        Value::of_counts(&row_major(&sizes)[..sizes.len()]),
        false.into(),
        Value::call("collections", "OrderedDict", []),
    ];
    arguments.extend(kind.storage.is_empty().then(|| kind.global()));
    Ok(Value::call("torch._utils", function, arguments))
}

impl Archive {
    /// Lays out the archive of a value.
    pub fn new(value: &Value) -> io::Result<Self> {
        let mut arrays = Vec::new();
        let mut keys = std::collections::HashMap::new();
        let mut pickler = Pickler::new(Vec::new(), |array: &Arc<Array>| {
            // A tensor that stands in two places is stored once.
            let key = *keys.entry(Arc::as_ptr(array)).or_insert(arrays.len());
            if key == arrays.len() {
                arrays.push(array.clone());
            }
            rebuild(array, key)
        })?;
        pickler.push(value)?;
        let small = [pickler.finish()?, b"little".into(), b"3\n".into()];
        let mut contents = Vec::new();
        for (name, bytes) in ["data.pkl", "byteorder", "version"].iter().zip(&small) {
            contents.push((format!("archive/{name}"), bytes.len() as u64));
        }
        for (key, array) in arrays.iter().enumerate() {
            let len = array.dtype.size().bytes_for(array.shape.elements());
            let len = len.map_err(io::Error::other)?;
            contents.push((format!("archive/data/{key}"), len));
        }
        let sizes = contents.iter().map(|(_, len)| *len);
        let overhead = contents.len() as u64 * MAX_OVERHEAD_BYTES;
        let total = sizes.fold(overhead, u64::saturating_add);
        if total >= MAX_ARCHIVE_BYTES {
            return Err(io::Error::other("its tensors are too large for a file"));
        }
        let is_large = total >= u32::MAX.into() || contents.len() >= u16::MAX.into();
        // The padding is an extra field too.
        let extra = zip64_field(is_large, &[0, 0]).len() as u64 + FIELD_HEAD_BYTES;
        let mut members = Vec::new();
        let mut header = 0;
        for (name, len) in contents {
            let header_end = header + LOCAL_HEADER_BYTES + name.len() as u64 + extra;
            let data = header_end.next_multiple_of(ALIGNMENT);
            members.push(Member {
                name,
                header,
                data,
                len,
            });
            header = data + len;
        }
        Ok(Self {
            small,
            arrays,
            members,
            is_large,
        })
    }

    /// The offset and the length of a tensor's data.
    pub fn data(&self, array: usize) -> (u64, u64) {
        let member = &self.members[self.small.len() + array];
        (member.data, member.len)
    }

    /// The size of its tensors' data.
    pub fn data_bytes(&self) -> u64 {
        (0..self.arrays.len()).map(|array| self.data(array).1).sum()
    }

    pub(crate) fn len(&self) -> u64 {
        let mut frames = self.frames(&vec![0; self.arrays.len()]);
        let (at, bytes) = frames.pop().expect("the directory");
        at + bytes.len() as u64
    }

    /// A size or an offset for a field of four bytes. In a large archive it is in the ZIP64 field.
    fn narrow(&self, number: u64) -> u64 {
        if self.is_large {
            u32::MAX.into()
        } else {
            number
        }
    }

    /// The fields that a member's header and its entry in the directory share.
    fn describe(&self, out: &mut Vec<u8>, member: &Member, crc: u32, extra_len: u64) {
        /// 1 January 1980, the earliest date that ZIP has.
        const DATE: u64 = 0x21;
        let version = if self.is_large { ZIP64 } else { ZIP };
        let len = self.narrow(member.len);
        put::<u16>(out, &[version, 0, 0, 0, DATE]); // no flags, no compression, midnight
        put::<u32>(out, &[crc.into(), len, len]);
        put::<u16>(out, &[member.name.len() as u64, extra_len]);
    }

    /// All that comes before a member's data.
    fn local_header(&self, out: &mut Vec<u8>, member: &Member, crc: u32) {
        let extra_len = member.data - member.header - LOCAL_HEADER_BYTES - member.name.len() as u64;
        let wide = zip64_field(self.is_large, &[member.len, member.len]);
        let padding = extra_len - wide.len() as u64 - FIELD_HEAD_BYTES;
        out.extend(ZIP_MAGIC);
        self.describe(out, member, crc, extra_len);
        out.extend(member.name.bytes().chain(wide));
        out.extend(b"FB"); // PyTorch's tag for padding
        put::<u16>(out, &[padding]);
        out.resize(out.len() + padding as usize, b'Z');
    }

    fn directory_entry(&self, out: &mut Vec<u8>, member: &Member, crc: u32) {
        let wide = zip64_field(self.is_large, &[member.len, member.len, member.header]);
        out.extend(b"PK\x01\x02");
        put::<u16>(out, &[ZIP64]);
        self.describe(out, member, crc, wide.len() as u64);
        put::<u16>(out, &[0, 0, 0]); // no comment, the first disk, not text
        put::<u32>(out, &[0, self.narrow(member.header)]); // no attributes
        out.extend(member.name.bytes().chain(wide));
    }

    /// What follows a directory of `len` bytes at offset `at`. The zeros number disks.
    fn end_records(&self, out: &mut Vec<u8>, at: u64, len: u64) {
        /// Of the ZIP64 record, after its signature and this number.
        const RECORD_BYTES: u64 = 44;
        let count = self.members.len() as u64;
        if self.is_large {
            out.extend(b"PK\x06\x06");
            put::<u64>(out, &[RECORD_BYTES]);
            put::<u16>(out, &[ZIP64, ZIP64]);
            put::<u32>(out, &[0, 0]);
            put::<u64>(out, &[count, count, len, at]);
            out.extend(b"PK\x06\x07");
            put::<u32>(out, &[0]);
            put::<u64>(out, &[at + len]);
            put::<u32>(out, &[1]); // one disk in all
        }
        let count = count.min(u16::MAX.into());
        out.extend(b"PK\x05\x06");
        put::<u16>(out, &[0, 0, count, count]);
        put::<u32>(out, &[len, at].map(|number| number.min(u32::MAX.into())));
        put::<u16>(out, &[0]); // no comment
    }

    /// Everything but the tensors' data, as runs of bytes with their offsets.
    fn frames(&self, crcs: &[u32]) -> Vec<(u64, Vec<u8>)> {
        let mut frames = vec![(0, Vec::new())];
        let mut directory = Vec::new();
        for (number, member) in self.members.iter().enumerate() {
            let small = self.small.get(number);
            let crc = match small {
                Some(bytes) => crc32fast::hash(bytes),
                None => crcs[number - self.small.len()],
            };
            let (_, out) = frames.last_mut().expect("one was pushed");
            self.local_header(out, member, crc);
            match small {
                Some(bytes) => out.extend(bytes),
                None => frames.push((member.data + member.len, Vec::new())),
            }
            self.directory_entry(&mut directory, member, crc);
        }
        let (start, out) = frames.last_mut().expect("one was pushed");
        let at = *start + out.len() as u64;
        out.extend(&directory);
        self.end_records(out, at, directory.len() as u64);
        frames
    }

    /// Completes the archive that starts at `base`, once its tensors are written with these checksums.
    pub(crate) fn write_frames(&self, target: &Target, base: u64, crcs: &[u32]) -> Result<()> {
        let mut frames = self.frames(crcs).into_iter();
        frames.try_for_each(|(at, bytes)| target.write_at(&bytes, base + at))
    }
}

/// Appends little-endian numbers, each as wide as a `T`.
fn put<T>(out: &mut Vec<u8>, numbers: &[u64]) {
    for number in numbers {
        out.extend(&number.to_le_bytes()[..size_of::<T>()]);
    }
}

/// The extra field that holds the sizes and offsets of a large archive. Others have none.
fn zip64_field(is_large: bool, numbers: &[u64]) -> Vec<u8> {
    const TAG: u64 = 1;
    let mut field = Vec::new();
    if is_large {
        put::<u16>(&mut field, &[TAG, size_of_val(numbers) as u64]);
        put::<u64>(&mut field, numbers);
    }
    field
}

/// Writes from `at` on what `stream` gives its sink, and sums it while it is still in the cache.
pub(crate) fn write_summed(
    target: &Target,
    mut at: u64,
    stream: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    stream(&mut |bytes| {
        hasher.update(bytes);
        target.write_at(bytes, at)?;
        at += bytes.len() as u64;
        Ok(())
    })?;
    Ok(hasher.finalize())
}

/// Writes one archive. Each tensor is a job, the largest first.
pub struct ArchiveWriter<'a> {
    source: &'a StateDict,
    archive: Archive,
    /// Where it starts in the file.
    base: u64,
    order: Vec<usize>,
    crcs: Vec<AtomicU32>,
}

impl<'a> ArchiveWriter<'a> {
    /// One that reads the tensors from `source`.
    pub fn new(source: &'a StateDict, archive: Archive) -> Self {
        let mut order = Vec::from_iter(0..archive.arrays.len());
        order.sort_by_key(|&array| std::cmp::Reverse(archive.data(array).1));
        Self {
            source,
            base: 0,
            crcs: order.iter().map(|_| AtomicU32::new(0)).collect(),
            order,
            archive,
        }
    }

    /// Writes all of it from one thread, as the part of a file that starts at `base`.
    pub(crate) fn write(mut self, target: &Target, base: u64, buffers: &mut Buffers) -> Result<()> {
        self.base = base;
        for job in 0..self.jobs() {
            self.run(target, job, buffers)?;
        }
        self.finish(target)
    }
}

impl FileWriter for ArchiveWriter<'_> {
    fn jobs(&self) -> usize {
        self.order.len()
    }

    fn run(&self, target: &Target, job: usize, buffers: &mut Buffers) -> Result<u64> {
        let array = self.order[job];
        let (at, len) = self.archive.data(array);
        let name = target.path.to_string_lossy();
        let mut parts = self.archive.arrays[array].parts.iter().cloned();
        let crc = write_summed(target, self.base + at, |sink| {
            parts.try_for_each(|part| self.source.stream(&name, part, buffers, &mut *sink))
        })?;
        self.crcs[array].store(crc, Ordering::Relaxed);
        Ok(len)
    }

    fn finish(&self, target: &Target) -> Result<()> {
        let crcs = Vec::from_iter(self.crcs.iter().map(|crc| crc.load(Ordering::Relaxed)));
        self.archive.write_frames(target, self.base, &crcs)
    }
}

/// Writes a small value as a whole file.
pub fn write_value(source: &StateDict, target: &Target, value: &Value) -> Result<()> {
    let archive = Archive::new(value).at(&target.path)?;
    ArchiveWriter::new(source, archive).write(target, 0, &mut Buffers::default())
}
