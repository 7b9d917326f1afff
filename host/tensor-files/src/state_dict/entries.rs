//! What a trainer saves besides the tensors that a checkpoint lists.

use std::collections::{BTreeMap, BTreeSet};

use crate::pickle::Value;

/// A named value that is not a tensor, such as a learning rate.
#[derive(Clone, Debug)]
pub enum Entry {
    /// The bytes of a `torch.save` archive, which can be copied unread.
    Stored {
        /// The file's number among the sources.
        file: u32,
        /// Where the archive starts.
        offset: u64,
        /// Its length.
        len: u64,
    },
    /// The value itself.
    Parsed(Value),
}

/// The rest of a state dict.
#[derive(Clone, Debug, Default)]
pub struct TrainerState {
    /// The values that are not tensors, by their dotted names.
    pub entries: BTreeMap<String, Entry>,
    /// For each dotted name, the tuple of keys that led to it in the saved dict.
    pub nesting: BTreeMap<String, Value>,
    /// Tensors that are complex128 to PyTorch, and have a last dimension of two f64 here.
    pub complex: BTreeSet<String>,
    /// Entries that the run had and whose files are missing: a name that stands for them, and the file.
    pub lost: BTreeMap<String, String>,
}
