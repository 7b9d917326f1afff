//! Writing `torch.save` archives.
//!
//! The place of every byte follows from the value alone, so threads can write tensors side by
//! side. The ZIP's headers, which hold their checksums, are written last.

use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::StateDict;
use crate::error::{At, Result};
use crate::pickle::{Array, Pickler, Value};
use crate::publish::{FileWriter, Target};
use crate::state_dict::Buffers;
use crate::torch::tensor::TorchType;
use crate::view::row_major;

/// PyTorch aligns data so that it can be mapped into memory.
const ALIGNMENT: u64 = 64;
const LOCAL_HEADER_BYTES: u64 = 30;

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
    let kind = TorchType::of(array.dtype, array.is_complex)
        .ok_or_else(|| io::Error::other(format!("PyTorch has no type {}", array.dtype)))?;
    let sizes = kind.packed(&array.shape);
    let elements: u64 = sizes.iter().product();
    let (function, class, len) = match kind.storage {
        "" => (
            "_rebuild_tensor_v3",
            Value::global("torch.storage", "UntypedStorage"),
            elements * kind.width(),
        ),
        class => (
            "_rebuild_tensor_v2",
            Value::global("torch", class),
            elements,
        ),
    };
    let arguments = [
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
    let dtype = kind.storage.is_empty().then(|| kind.global());
    Ok(Value::call(
        "torch._utils",
        function,
        arguments.into_iter().chain(dtype),
    ))
}

impl Archive {
    /// Lays out the archive of a value.
    pub fn new(value: &Value) -> io::Result<Self> {
        let mut arrays = Vec::new();
        let mut pickler = Pickler::new(Vec::new(), |array: &Arc<Array>| {
            arrays.push(array.clone());
            rebuild(array, arrays.len() - 1)
        })?;
        pickler.push(value)?;
        let small = [pickler.finish()?, b"little".into(), b"3\n".into()];
        let mut contents = Vec::from_iter(
            ["data.pkl", "byteorder", "version"]
                .into_iter()
                .zip(&small)
                .map(|(name, bytes)| (name.to_owned(), bytes.len() as u64)),
        );
        for (key, array) in arrays.iter().enumerate() {
            let len = array
                .dtype
                .size()
                .bytes_for(array.shape.elements())
                .map_err(io::Error::other)?;
            contents.push((format!("data/{key}"), len));
        }
        let total = contents.iter().try_fold(0u64, |total, (_, len)| {
            total.checked_add(*len)?.checked_add(256)
        });
        let total = total
            .filter(|&total| total < 1 << 62)
            .ok_or_else(|| io::Error::other("its tensors are too large for a file"))?;
        let is_large = total >= u32::MAX.into() || contents.len() >= u16::MAX.into();
        let (mut members, mut header) = (Vec::new(), 0);
        for (name, len) in contents {
            let name = format!("archive/{name}");
            // The padding is an extra field, which has a head of four bytes.
            let extra = 4 + if is_large { 20 } else { 0 };
            let data = (header + LOCAL_HEADER_BYTES + name.len() as u64 + extra)
                .next_multiple_of(ALIGNMENT);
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
        let last = self.frames(|_| 0).pop().expect("the directory");
        last.0 + last.1.len() as u64
    }

    /// The fields that a member's header and its entry in the directory share.
    fn describe(&self, out: &mut Vec<u8>, member: &Member, crc: u32, extra: u64) {
        /// 1 January 1980, the earliest date that ZIP has.
        const DATE: u64 = 0x21;
        let len = if self.is_large {
            u32::MAX.into()
        } else {
            member.len
        };
        let version = if self.is_large { 45 } else { 20 };
        fields(
            out,
            &[
                (2, version),
                (2, 0),
                (2, 0),
                (2, 0),
                (2, DATE),
                (4, crc.into()),
                (4, len),
                (4, len),
                (2, member.name.len() as u64),
                (2, extra),
            ],
        );
    }

    /// Everything but the tensors' data, as runs of bytes with their offsets.
    fn frames(&self, crc_of_array: impl Fn(usize) -> u32) -> Vec<(u64, Vec<u8>)> {
        let (mut frames, mut directory) = (vec![(0, Vec::new())], Vec::new());
        for (number, member) in self.members.iter().enumerate() {
            let small = self.small.get(number);
            let crc = small.map_or_else(
                || crc_of_array(number - self.small.len()),
                |bytes| crc32fast::hash(bytes),
            );
            let (start, out) = frames.last_mut().expect("one was pushed");
            fields(out, &[(4, 0x0403_4b50)]);
            self.describe(
                out,
                member,
                crc,
                member.data - member.header - LOCAL_HEADER_BYTES - member.name.len() as u64,
            );
            out.extend(member.name.bytes());
            if self.is_large {
                fields(out, &[(2, 1), (2, 16), (8, member.len), (8, member.len)]);
            }
            let padding = member.data - *start - out.len() as u64 - 4;
            fields(out, &[(2, u16::from_le_bytes(*b"FB").into()), (2, padding)]);
            out.resize(out.len() + padding as usize, b'Z');
            match small {
                Some(bytes) => out.extend(bytes),
                None => frames.push((member.data + member.len, Vec::new())),
            }

            fields(&mut directory, &[(4, 0x0201_4b50), (2, 45)]);
            self.describe(
                &mut directory,
                member,
                crc,
                if self.is_large { 28 } else { 0 },
            );
            fields(
                &mut directory,
                &[
                    (2, 0),
                    (2, 0),
                    (2, 0),
                    (4, 0),
                    (
                        4,
                        if self.is_large {
                            u32::MAX.into()
                        } else {
                            member.header
                        },
                    ),
                ],
            );
            directory.extend(member.name.bytes());
            if self.is_large {
                fields(
                    &mut directory,
                    &[
                        (2, 1),
                        (2, 24),
                        (8, member.len),
                        (8, member.len),
                        (8, member.header),
                    ],
                );
            }
        }
        let (start, out) = frames.last_mut().expect("one was pushed");
        let (count, at, len) = (
            self.members.len() as u64,
            *start + out.len() as u64,
            directory.len() as u64,
        );
        out.append(&mut directory);
        if self.is_large {
            fields(
                out,
                &[
                    (4, 0x0606_4b50),
                    (8, 44),
                    (2, 45),
                    (2, 45),
                    (4, 0),
                    (4, 0),
                    (8, count),
                    (8, count),
                    (8, len),
                    (8, at),
                ],
            );
            fields(out, &[(4, 0x0706_4b50), (4, 0), (8, at + len), (4, 1)]);
        }
        let [count, at, len] = [
            (count, u16::MAX.into()),
            (at, u32::MAX.into()),
            (len, u32::MAX.into()),
        ]
        .map(|(value, most)| value.min(most));
        fields(
            out,
            &[
                (4, 0x0605_4b50),
                (2, 0),
                (2, 0),
                (2, count),
                (2, count),
                (4, len),
                (4, at),
                (2, 0),
            ],
        );
        frames
    }

    /// Completes the archive that starts at `base`, once its tensors are written.
    pub fn write_frames(
        &self,
        target: &Target,
        base: u64,
        crc_of_array: impl Fn(usize) -> u32,
    ) -> Result<()> {
        self.frames(crc_of_array)
            .iter()
            .try_for_each(|(at, bytes)| target.file.write_all_at(bytes, base + at).at(&target.path))
    }

    /// Returns the tensor's checksum.
    fn write_array(
        &self,
        source: &StateDict,
        target: &Target,
        base: u64,
        array: usize,
        buffers: &mut Buffers,
    ) -> Result<u32> {
        let mut sink = Sink::new(target, base + self.data(array).0);
        for part in &self.arrays[array].parts {
            source.stream(
                &target.path.to_string_lossy(),
                part.clone(),
                buffers,
                |bytes| sink.write(bytes),
            )?;
        }
        Ok(sink.crc())
    }

    /// Writes all of it from one thread.
    pub fn write(
        &self,
        source: &StateDict,
        target: &Target,
        base: u64,
        buffers: &mut Buffers,
    ) -> Result<()> {
        let crcs = (0..self.arrays.len())
            .map(|array| self.write_array(source, target, base, array, buffers));
        let crcs = crcs.collect::<Result<Vec<_>>>()?;
        self.write_frames(target, base, |array| crcs[array])
    }
}

/// Appends little-endian numbers of these widths.
fn fields(out: &mut Vec<u8>, fields: &[(usize, u64)]) {
    fields
        .iter()
        .for_each(|(width, value)| out.extend(&value.to_le_bytes()[..*width]));
}

/// Writes one tensor's data, and sums it while it is still in the cache.
pub(crate) struct Sink<'a> {
    target: &'a Target,
    at: u64,
    hasher: crc32fast::Hasher,
}

impl<'a> Sink<'a> {
    pub fn new(target: &'a Target, at: u64) -> Self {
        Self {
            target,
            at,
            hasher: crc32fast::Hasher::new(),
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        self.target
            .file
            .write_all_at(bytes, self.at)
            .at(&self.target.path)?;
        self.at += bytes.len() as u64;
        Ok(())
    }

    pub fn crc(self) -> u32 {
        self.hasher.finalize()
    }
}

/// A file that is one archive. Each tensor is a job, the largest first.
pub struct ArchiveWriter<'a> {
    source: &'a StateDict,
    archive: Archive,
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
            crcs: order.iter().map(|_| AtomicU32::new(0)).collect(),
            order,
            archive,
        }
    }
}

impl FileWriter for ArchiveWriter<'_> {
    fn jobs(&self) -> usize {
        self.order.len()
    }

    fn run(&self, target: &Target, job: usize, buffers: &mut Buffers) -> Result<u64> {
        let array = self.order[job];
        let crc = self
            .archive
            .write_array(self.source, target, 0, array, buffers)?;
        self.crcs[array].store(crc, Ordering::Relaxed);
        Ok(self.archive.data(array).1)
    }

    fn finish(&self, target: &Target) -> Result<()> {
        self.archive
            .write_frames(target, 0, |array| self.crcs[array].load(Ordering::Relaxed))
    }
}

/// Writes a small value as a whole file.
pub fn write_value(source: &StateDict, target: &Target, value: &Value) -> Result<()> {
    Archive::new(value)
        .at(&target.path)?
        .write(source, target, 0, &mut Buffers::default())
}
