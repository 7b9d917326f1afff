//! Where the bytes of a shard lie.

use std::fmt::Display;

use shardwright_reshard_math::{Run, Runs, Shard, Window};

use crate::TensorInfo;
use crate::error::{Error, Result};

/// The longest runs of bytes that make up a shard, for a caller who maps the file. A run's `source` counts from the
/// first byte of the whole tensor, stored row by row as safetensors does, and its `target` from that of the shard.
///
/// A cut of the first dimension is one run, which can be used where it lies. No run covers a shard's padding.
///
/// ```
/// use shardwright_placement::math::{Layout, Mesh, Split};
/// use shardwright_placement::{Dtype, TensorInfo, byte_runs};
///
/// let tensor = TensorInfo::new("down_proj.weight", Dtype::Bf16, &[2, 8])?;
/// let layout = Layout::new(&[2, 8], Mesh::new(&[2])?, &[Split::balanced(1, 0)])?;
/// let runs = byte_runs(&tensor, &layout.shard(1)?)?;
/// assert!(runs.map(|run| (run.source, run.target, run.len)).eq([(8, 0, 8), (24, 8, 8)]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If the shard is of a tensor with another shape, or elements are narrower than a byte and a run ends inside one.
pub fn byte_runs(
    tensor: &TensorInfo,
    shard: &Shard<'_>,
) -> Result<impl Iterator<Item = Run> + use<>> {
    let (name, dtype, dims) = (tensor.name(), tensor.dtype(), tensor.dims());
    let fault = |error: &dyn Display| Error::tensor(name, format!("{dtype} {dims:?}: {error}"));
    let cut = shard.layout().shape();
    if *cut != dims {
        return Err(fault(&format_args!("the shard is one of {cut:?}")));
    }
    let mut all = Vec::new();
    for block in shard.blocks() {
        let whole = Window::new(dims, block.region).map_err(|error| fault(&error))?;
        all.push(Runs::new(dtype.size(), &whole, &block.window).map_err(|error| fault(&error))?);
    }
    Ok(all.into_iter().flatten())
}
