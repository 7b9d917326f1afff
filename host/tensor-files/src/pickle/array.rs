//! Tensors among the values of a pickle.

use shardwright_reshard_math::Dims;

use super::Value;
use crate::Dtype;
use crate::view::View;

/// A tensor inside a pickle: the row-major elements of its parts, one after another.
#[derive(Clone, Debug)]
pub struct Array {
    /// Its element type.
    pub dtype: Dtype,
    /// Its shape.
    pub shape: Dims,
    /// The views that hold its elements.
    pub parts: Vec<View>,
    /// Whether PyTorch sees the last dimension's pairs of f64 as complex128.
    pub is_complex: bool,
    /// Whether the rank that saved it shared it with others.
    pub sharing: Sharing,
}

/// How a job's ranks hold a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sharing {
    /// It is a plain tensor.
    #[default]
    Plain,
    /// It is a DTensor or a ShardedTensor that is cut once at most.
    Among {
        /// The shard that this rank has.
        index: u64,
        /// The number of different shards.
        count: u64,
    },
    /// It is a DTensor that several axes of its mesh cut.
    OnSeveralAxes,
}

impl Array {
    /// One whose only part is `view`.
    pub(crate) fn of(view: View, is_complex: bool) -> Self {
        Self {
            dtype: view.dtype,
            shape: view.shape,
            parts: vec![view],
            is_complex,
            sharing: Sharing::Plain,
        }
    }
}

impl Value {
    /// How the ranks held it, if it is a tensor.
    pub fn sharing(&self) -> Sharing {
        match self {
            Self::Tensor(array) => array.sharing,
            _ => Sharing::Plain,
        }
    }
}
