//! The calls by which PyTorch pickles a tensor, read as views of its storage.

use super::sharded;
use crate::Dtype;
use crate::pickle::{Array, Value};
use crate::view::{self, View, row_major};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TorchType {
    pub dtype: Dtype,
    pub name: &'static str,
    /// The class of its typed storage, for the types that have one.
    pub storage: &'static str,
}

const COMPLEX128: &str = "complex128";

const TYPES: [(&str, &str, Dtype); 21] = [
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
    (COMPLEX128, "ComplexDoubleStorage", Dtype::F64),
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
    fn find(wanted: impl Fn(&Self) -> bool) -> Option<Self> {
        let kind = |&(name, storage, dtype)| Self {
            dtype,
            name,
            storage,
        };
        TYPES.iter().map(kind).find(wanted)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::find(|kind| kind.name == name)
    }

    pub fn of_storage(class: &str) -> Option<Self> {
        Self::find(|kind| kind.storage == class && !class.is_empty())
    }

    pub fn of(dtype: Dtype, is_complex: bool) -> Result<Self, String> {
        let kind = Self::find(|kind| kind.dtype == dtype && kind.is_complex() == is_complex);
        kind.ok_or_else(|| format!("PyTorch has no type {dtype}"))
    }

    pub fn is_complex(self) -> bool {
        self.name == COMPLEX128
    }

    pub fn global(self) -> Value {
        Value::global("torch", self.name)
    }

    /// PyTorch counts F4 in pairs along the last dimension, and complex128 has one more here, in
    /// which a size is 2 and an offset 0.
    pub fn unpacked(self, dims: &[u64], in_added_dimension: u64) -> Vec<u64> {
        let mut dims = dims.to_vec();
        if let Some(last) = dims.last_mut().filter(|_| self.dtype == Dtype::F4) {
            *last = last.saturating_mul(2);
        }
        dims.extend(self.is_complex().then_some(in_added_dimension));
        dims
    }

    /// The reverse of that.
    pub fn packed(self, dims: &[u64]) -> Vec<u64> {
        let mut dims = dims[..dims.len().saturating_sub(self.is_complex().into())].to_vec();
        if let Some(last) = dims.last_mut().filter(|_| self.dtype == Dtype::F4) {
            *last /= 2;
        }
        dims
    }

    /// The bytes of one of PyTorch's elements.
    pub fn width(self) -> u64 {
        u64::from(self.dtype.size().bits().div_ceil(8)) << u32::from(self.is_complex())
    }
}

/// Where a storage's bytes are.
#[derive(Clone, Copy)]
pub(crate) struct Storage {
    pub file: u32,
    pub offset: u64,
    pub len: u64,
}

impl Storage {
    /// `len` of its bytes, from byte `start`.
    pub fn part(mut self, start: u64, len: u64) -> Self {
        self.offset += start;
        Self { len, ..self }
    }
}

/// What a call does, looking through the wrapper that a subclass of tensors adds.
pub fn function_and_arguments(call: &Value) -> (Option<&str>, &[Value]) {
    match call.class() {
        Some("_rebuild_from_type_v2") => (call.argument(0).name(), call.argument(2).items()),
        function => (function, call.arguments()),
    }
}

/// The tensor that a call makes, if it makes one of a kind that can be read.
pub fn fold(
    call: &Value,
    storage: &mut impl FnMut(&str) -> Result<Storage, String>,
) -> Result<Option<Value>, String> {
    let (function, arguments) = function_and_arguments(call);
    let argument = |index: usize| arguments.get(index).unwrap_or(&Value::None);
    let id = argument(0);
    let (kind, flags) = match function.unwrap_or_default() {
        "DeviceMesh" => return Ok(sharded::mesh_position(call)),
        "_rebuild_parameter"
        | "_rebuild_parameter_with_state"
        | "_rebuild_device_tensor_from_cpu_tensor" => return Ok(id.view().map(|_| id.clone())),
        "_rebuild_wrapper_subclass" => return sharded::fold(arguments, call.argument(3)),
        "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_npu_tensor" => {
            let class = id.argument(1).name();
            (class.and_then(TorchType::of_storage), argument(6))
        }
        "_rebuild_tensor_v3" => (argument(6).name().and_then(TorchType::named), argument(7)),
        _ => return Ok(None),
    };
    let Some(kind) = kind else { return Ok(None) };
    let unsound =
        "a tensor lacks its storage, offset, sizes or strides, or has more than 8 dimensions";
    let key = id.argument(2).text().ok_or(unsound)?;
    let first = argument(1).count().ok_or(unsound)?;
    let sizes = argument(2).counts().ok_or(unsound)?;
    let strides = argument(3).counts().ok_or(unsound)?;
    let view = strided(kind, storage(key)?, first, &sizes, strides)?;
    let view = signed(view, kind, flags)?;
    Ok(Some(Array::of(view, kind.is_complex()).into()))
}

fn strided(
    kind: TorchType,
    storage: Storage,
    first: u64,
    sizes: &[u64],
    mut strides: Vec<u64>,
) -> Result<View, String> {
    let shape = view::shape(&kind.unpacked(sizes, 2))?;
    if strides.len() != sizes.len() {
        let problem = format!("a tensor has sizes {sizes:?} and strides {strides:?}");
        return Err(problem);
    }
    if shape.elements() == 0 {
        return Ok(View::constant(kind.dtype, shape, 0));
    }
    let packed = row_major(sizes);
    let mut last = first;
    for (dim, stride) in strides.iter_mut().enumerate() {
        last = last.saturating_add((sizes[dim] - 1).saturating_mul(*stride));
        // A dimension of length 1 may have any stride.
        if sizes[dim] == 1 {
            *stride = packed[dim];
        }
    }
    if last >= storage.len / kind.width() {
        return Err(format!(
            "a tensor reaches element {last} of a storage of {} bytes",
            storage.len
        ));
    }
    if kind.dtype == Dtype::F4 {
        if strides != packed[..sizes.len()] {
            return Err("packed 4-bit data must be contiguous".into());
        }
        strides = row_major(&shape).into();
    } else if kind.is_complex() {
        let doubled = strides.iter().map(|stride| stride.saturating_mul(2));
        strides = doubled.chain([1]).collect();
    }
    let offset = storage.offset + first * kind.width();
    Ok(View::stored(
        storage.file,
        offset,
        kind.dtype,
        shape,
        &strides,
    ))
}

/// Applies the flags with which PyTorch negates and conjugates lazily.
fn signed(mut view: View, kind: TorchType, flags: &Value) -> Result<View, String> {
    let Some(piece) = view.pieces.first_mut() else {
        return Ok(view);
    };
    piece.sign.negated = flags.get("neg").is_true();
    piece.sign.conjugated = flags.get("conj").is_true();
    if kind.is_complex() && piece.sign.conjugated {
        let dim = view.shape.len() - 1;
        let mut imaginary = view.part(dim, 1, 2)?.as_part(dim, 1, 2)?;
        imaginary.pieces[0].sign.negated ^= true;
        view = view.part(dim, 0, 2)?.as_part(dim, 0, 2)?;
        view.merge(imaginary)?;
    }
    Ok(view)
}

/// PyTorch's name for a type, such as `bfloat16`, if it has one.
pub fn type_name(dtype: Dtype) -> Option<&'static str> {
    TorchType::of(dtype, false).ok().map(|kind| kind.name)
}
