//! The `.metadata` of a native checkpoint: a pickle of PyTorch's `Metadata`.
//!
//! It is written a chunk at a time, since it may list millions.

use std::io::{self, BufWriter, Write};

use super::plan::{Item, Native};
use crate::StateDict;
use crate::error::{At, Context, Result};
use crate::files;
use crate::pickle::{Pickler, Value};
use crate::publish::Target;
use crate::torch::tensor::TorchType;

const MODULE: &str = "torch.distributed.checkpoint.metadata";
const FILE_MODULE: &str = "torch.distributed.checkpoint.filesystem";
const BUFFER_BYTES: usize = 1 << 16;

/// An item, with the name of the file that holds it.
type Stored<'a> = (&'a str, &'a Item);

pub(super) fn write(plan: &Native, checkpoint: &StateDict, target: &Target) -> Result<()> {
    let kinds = checkpoint.tensors().map(|info| {
        let is_complex = checkpoint.state.complex.contains(info.name());
        TorchType::of(info.dtype(), is_complex).in_tensor(info.name())
    });
    let metadata = Metadata {
        plan,
        checkpoint,
        kinds: kinds.collect::<Result<_>>()?,
    };
    let file = BufWriter::with_capacity(BUFFER_BYTES, files::Appender::new(target, 0));
    metadata.pickle(file).at(&target.path)
}

struct Metadata<'a> {
    plan: &'a Native,
    checkpoint: &'a StateDict,
    /// The type of each of the checkpoint's tensors.
    kinds: Vec<TorchType>,
}

fn object<const N: usize>(class: &str, fields: [(&str, Value); N]) -> Value {
    Value::instance(MODULE, class, Value::dict(fields))
}

impl Metadata<'_> {
    fn pickle(&self, file: impl Write) -> io::Result<()> {
        let mut items = Vec::new();
        for file in self.plan.data_files() {
            let name = &file.summary.name[self.plan.folder.len()..];
            items.extend(file.items.iter().map(|item| (name, item)));
        }
        let owner = |(_, item): &Stored<'_>| (item.place.is_none(), item.number);
        items.sort_by_key(owner);
        // The chunks of one tensor, or one entry.
        let groups = || items.chunk_by(|a, b| owner(a) == owner(b));

        let no_tensors = "a key of the state dict is a tensor";
        let mut out = Pickler::new(file, |_| Err(io::Error::other(no_tensors)))?;
        out.push(&Value::instance(MODULE, "Metadata", Value::None))?;
        out.push(&Value::dict([
            ("planner_data", Value::None),
            ("storage_meta", Value::None),
            ("version", "1.0.0".into()),
        ]))?;
        let mut set_dict = |name: &str, pairs: &mut dyn Iterator<Item = (Value, Value)>| {
            out.push(&name.into())?;
            out.push(&Value::empty_dict())?;
            for (key, value) in pairs {
                out.push(&key)?;
                out.push(&value)?;
                out.set_item()?;
            }
            out.set_item()
        };
        let mut described =
            groups().map(|group| (self.name(group[0].1).into(), self.describe(group)));
        set_dict("state_dict_metadata", &mut described)?;
        if self.plan.is_nested {
            let names = groups().map(|group| self.name(group[0].1));
            let mut nesting = names.map(|name| (name.into(), self.nested_keys(name)));
            set_dict("planner_data", &mut nesting)?;
        }
        let numbered = groups().flat_map(|group| (0..).zip(group));
        let mut places =
            numbered.map(|(index, (file, item))| (self.index(item, index), place(file, item)));
        set_dict("storage_data", &mut places)?;
        out.set_state()?;
        out.finish()?.flush()
    }

    fn name(&self, item: &Item) -> &str {
        match item.place {
            Some(_) => self.checkpoint.tensors[item.number as usize].info.name(),
            None => &self.plan.entries[item.number as usize],
        }
    }

    /// The keys that lead to `name` in the state dict.
    fn nested_keys(&self, name: &str) -> Value {
        let known = self.checkpoint.state.nesting.get(name).cloned();
        known.unwrap_or_else(|| Value::tuple([name.into()]))
    }

    /// A `torch.Size` of the tensor that `item` is a chunk of.
    fn size(&self, item: &Item, dims: &[u64]) -> Value {
        let dims = self.kinds[item.number as usize].packed(dims);
        Value::call("torch", "Size", [Value::of_counts(&dims)])
    }

    fn describe(&self, group: &[Stored<'_>]) -> Value {
        let (_, first) = group[0];
        if first.place.is_none() {
            return Value::instance(MODULE, "BytesStorageMetadata", Value::None);
        }
        let tensor = first.number as usize;
        let strided = "torch.strided".into();
        let layout = Value::call("torch.serialization", "_get_layout", [strided]);
        let requires_grad = false.into();
        let contiguous = Value::call(MODULE, "_MEM_FORMAT_ENCODING", [Value::Int(0)]);
        let is_pinned = false.into();
        let dtype = self.kinds[tensor].global();
        let properties = Value::tuple([dtype, layout, requires_grad, contiguous, is_pinned]);
        let properties = Value::instance(MODULE, "TensorProperties", properties);
        let regions = group.iter().filter_map(|(_, item)| item.region());
        let chunks = regions.map(|region| {
            let offsets = ("offsets", self.size(first, region.start()));
            let sizes = ("sizes", self.size(first, region.size()));
            object("ChunkStorageMetadata", [offsets, sizes])
        });
        let shape = self.checkpoint.tensors[tensor].info.shape();
        let fields = [
            ("properties", properties),
            ("size", self.size(first, shape)),
            ("chunks", Value::list(chunks)),
        ];
        object("TensorStorageMetadata", fields)
    }

    /// The key by which PyTorch looks up an entry, or chunk number `index` of a tensor.
    fn index(&self, item: &Item, index: u64) -> Value {
        let (index, offset) = match item.region() {
            Some(region) => (index.into(), self.size(item, region.start())),
            None => (Value::None, Value::None),
        };
        let name = self.name(item).into();
        let fields = [("fqn", name), ("index", index), ("offset", offset)];
        object("MetadataIndex", fields)
    }
}

fn place(file: &str, item: &Item) -> Value {
    let fields = Value::dict([
        ("relative_path", file.into()),
        ("offset", item.offset.into()),
        ("length", item.len.into()),
    ]);
    Value::instance(FILE_MODULE, "_StorageInfo", fields)
}
