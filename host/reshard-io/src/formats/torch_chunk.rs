//! One chunk of a native checkpoint: a `torch.save` archive that holds one tensor.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use shardwright_reshard_math::MAX_DIMS;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::Pickle;
use crate::Dtype;
use crate::checkpoint::Strides;

/// The description of one tensor takes about 200 bytes.
const MAX_RECORD_BYTES: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct TorchType {
    pub dtype: Dtype,
    name: &'static str,
    /// The class of its typed storage, for the types that have one.
    storage: &'static str,
}

const TYPES: [(&str, &str, Dtype); 20] = [
    ("bool", "BoolStorage", Dtype::Bool),
    ("uint8", "ByteStorage", Dtype::U8),
    ("int8", "CharStorage", Dtype::I8),
    ("int16", "ShortStorage", Dtype::I16),
    ("int32", "IntStorage", Dtype::I32),
    ("int64", "LongStorage", Dtype::I64),
    ("float16", "HalfStorage", Dtype::F16),
    ("bfloat16", "BFloat16Storage", Dtype::Bf16),
    ("float32", "FloatStorage", Dtype::F32),
    ("float64", "DoubleStorage", Dtype::F64),
    ("complex64", "ComplexFloatStorage", Dtype::C64),
    ("uint16", "", Dtype::U16),
    ("uint32", "", Dtype::U32),
    ("uint64", "", Dtype::U64),
    ("float8_e5m2", "", Dtype::F8E5M2),
    ("float8_e4m3fn", "", Dtype::F8E4M3),
    ("float8_e8m0fnu", "", Dtype::F8E8M0),
    ("float8_e4m3fnuz", "", Dtype::F8E4M3Fnuz),
    ("float8_e5m2fnuz", "", Dtype::F8E5M2Fnuz),
    ("float4_e2m1fn_x2", "", Dtype::F4),
];

impl TorchType {
    pub fn named(name: &str) -> Option<Self> {
        TYPES
            .iter()
            .find(|known| known.0 == name)
            .map(|&(name, storage, dtype)| Self {
                dtype,
                name,
                storage,
            })
    }

    /// PyTorch counts F4 in pairs along the last dimension, and safetensors counts each element.
    pub fn unpacked(self, dims: &[u64]) -> Vec<u64> {
        let mut dims = dims.to_vec();
        if let Some(last) = dims.last_mut().filter(|_| self.dtype == Dtype::F4) {
            *last = last.saturating_mul(2);
        }
        dims
    }

    fn width(self) -> u64 {
        self.dtype.size().bits().div_ceil(8).into()
    }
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

fn damaged(error: impl std::fmt::Display) -> String {
    format!("its chunk is not a sound `torch.save` archive: {error}")
}

fn small_entry(archive: &mut ZipArchive<Section<'_>>, name: &str) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    archive
        .by_name(name)
        .map_err(damaged)?
        .take(MAX_RECORD_BYTES)
        .read_to_end(&mut bytes)
        .map_err(damaged)?;
    Ok(bytes)
}

/// The offset in `file` of the tensor's first element, and its strides unless it is row-major.
pub(super) fn locate(
    file: &File,
    range: Range<u64>,
    kind: TorchType,
    sizes: &[u64],
) -> Result<(u64, Strides), String> {
    let mut archive = ZipArchive::new(Section {
        file,
        range: range.clone(),
        position: 0,
    })
    .map_err(damaged)?;
    // PyTorch names the folder after the file, and a chunk is saved to a stream without a name.
    if archive.index_for_name("archive/byteorder").is_some()
        && small_entry(&mut archive, "archive/byteorder")? != b"little"
    {
        return Err("it was saved big-endian, which is not supported".into());
    }
    let record = small_entry(&mut archive, "archive/data.pkl")?;
    let pickle = Pickle::parse(&record).map_err(damaged)?;
    let mut call = pickle.root();
    if call.callee().name() == Some("_rebuild_parameter") {
        call = call.arguments().get(0);
    }
    let arguments = call.arguments();
    let storage = arguments.get(0).arguments();
    let right_type = match call.callee().name() {
        Some("_rebuild_tensor_v2") => storage.get(1).name() == Some(kind.storage),
        Some("_rebuild_tensor_v3") => arguments.get(6).name() == Some(kind.name),
        other => {
            return Err(format!(
                "its chunk is not a plain tensor, but made by {:?}",
                other.unwrap_or("nothing")
            ));
        }
    };
    if !right_type || arguments.get(2).numbers(MAX_DIMS).as_deref() != Some(sizes) {
        return Err(format!(
            "its chunk is not the {} {sizes:?} that the metadata lists",
            kind.name
        ));
    }
    let strides = arguments
        .get(3)
        .numbers(MAX_DIMS)
        .filter(|strides| strides.len() == sizes.len());
    let (Some(key), Some(first), Some(mut strides)) =
        (storage.get(2).text(), arguments.get(1).number(), strides)
    else {
        return Err(damaged("the storage, offset or strides are missing"));
    };
    strides
        .iter_mut()
        .zip(sizes)
        .filter(|(_, len)| **len == 1)
        .for_each(|(stride, _)| *stride = 0);

    let data = archive
        .by_name(&format!("archive/data/{key}"))
        .map_err(damaged)?;
    let start = data
        .data_start()
        .filter(|_| data.compression() == CompressionMethod::Stored);
    let start = start.ok_or_else(|| damaged("the data is compressed"))?;
    let room = data
        .size()
        .min((range.end - range.start).saturating_sub(start));
    let last = sizes
        .iter()
        .zip(&strides)
        .fold(first, |last, (len, stride)| {
            last.saturating_add((len - 1).saturating_mul(*stride))
        });
    if last >= room / kind.width() {
        return Err(format!(
            "its chunk reaches element {last} of a storage of {room} bytes"
        ));
    }
    let row_major = (0..sizes.len())
        .all(|dim| sizes[dim] == 1 || strides[dim] == sizes[dim + 1..].iter().product::<u64>());
    if !row_major && kind.dtype == Dtype::F4 {
        return Err("packed 4-bit data must be contiguous".into());
    }
    Ok((
        range.start + start + first * kind.width(),
        (!row_major).then(|| strides.into()),
    ))
}
