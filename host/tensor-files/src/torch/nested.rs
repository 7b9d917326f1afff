//! A nested dict in a `torch.save` file, as tensors and entries under dotted names.

use std::path::Path;

use super::file as torch_file;
use crate::error::{Error, Result, invalid_tensor};
use crate::pickle::{Form, Value};
use crate::state_dict::{Catalog, Entry, MAX_TENSORS};

/// Calls `found` with each leaf, its dotted name and the keys that lead to it. Like PyTorch's
/// distributed checkpoints, it goes into dicts, and into the lists that hold a dict or a tensor.
fn leaves(
    value: &Value,
    keys: &mut Vec<Value>,
    found: &mut impl FnMut(&[Value], &Value) -> Result<()>,
) -> Result<()> {
    fn has_branches(list: &Value) -> bool {
        let is_branch =
            |item: &Value| matches!(item, Value::Tensor(_)) || item.is_dict() || has_branches(item);
        list.is_sequence() && list.items().iter().any(is_branch)
    }
    let mut visit = |key: Value, child| {
        keys.push(key);
        let visited = leaves(child, keys, found);
        keys.pop();
        visited
    };
    if value.is_dict() {
        let mut pairs = value.pairs().iter();
        pairs.try_for_each(|(key, child)| visit(key.clone(), child))
    } else if has_branches(value) {
        let mut items = (0u64..).zip(value.items());
        items.try_for_each(|(index, child)| visit(index.into(), child))
    } else {
        found(keys, value)
    }
}

fn dotted(keys: &[Value]) -> String {
    let word = |key: &Value| key.text().map_or_else(|| key.to_string(), str::to_owned);
    Vec::from_iter(keys.iter().map(word)).join(".")
}

/// Refuses a tensor of a kind that was not understood, so that it is not taken for a setting.
pub fn refuse_unread_tensor(path: &Path, name: &str, value: &Value) -> Result<()> {
    let kind = match value.class() {
        Some(class @ "_rebuild_from_type_v2") => value.argument(1).name().unwrap_or(class),
        Some(class) if class.starts_with("_rebuild") || class == "ShardedTensor" => class,
        _ => return Ok(()),
    };
    let problem =
        format!("it is not a plain tensor, a DTensor or a ShardedTensor, but made by {kind:?}");
    Err(invalid_tensor(path, name, problem))
}

fn name_clash(path: &Path, name: &str) -> Error {
    Error::invalid(path, format!("two of its values have the name {name:?}"))
}

fn add_entry(catalog: &mut Catalog, path: &Path, keys: &[Value], value: &Value) -> Result<()> {
    let state = &mut catalog.state;
    if state.entries.len() == MAX_TENSORS {
        let problem = format!("a checkpoint may have at most {MAX_TENSORS} entries");
        return Err(Error::invalid(path, problem));
    }
    let name = dotted(keys);
    let keys = Value::tuple(keys.to_vec());
    state.nesting.insert(name.clone(), keys);
    state.entries.insert(name, Entry::Parsed(value.clone()));
    Ok(())
}

/// Keeps every leaf as an entry, tensors too: the state of a scheduler or of a random generator.
pub fn add_entries(
    catalog: &mut Catalog,
    path: &Path,
    under: &[&str],
    value: &Value,
) -> Result<()> {
    add_entries_of_rank(catalog, path, 0, under, value)
}

/// The same for what every rank saves. Rank 0 comes first; what another has otherwise is kept under `rank_N`.
pub fn add_entries_of_rank(
    catalog: &mut Catalog,
    path: &Path,
    rank: u32,
    under: &[&str],
    value: &Value,
) -> Result<()> {
    let mut keys = Vec::from_iter(under.iter().map(|&key| key.into()));
    leaves(value, &mut keys, &mut |keys, leaf| {
        let mut keys = keys.to_vec();
        if rank > 0 {
            if let Some(Entry::Parsed(first)) = catalog.state.entries.get(&dotted(&keys))
                && first.is_same(leaf, &catalog.sources)?
            {
                return Ok(());
            }
            keys.insert(0, format!("rank_{rank}").as_str().into());
        }
        let name = dotted(&keys);
        if catalog.has(&name) || catalog.state.entries.contains_key(&name) {
            return Err(name_clash(path, &name));
        }
        add_entry(catalog, path, &keys, leaf)
    })
}

/// Adds the tensors and entries of a nested dict whose dotted names are `wanted`.
pub fn add_all(
    catalog: &mut Catalog,
    path: &Path,
    value: &Value,
    wanted: impl Fn(&str) -> bool,
) -> Result<()> {
    leaves(value, &mut Vec::new(), &mut |keys, leaf| {
        let name = match keys {
            [] => "tensor".into(),
            _ => dotted(keys),
        };
        refuse_unread_tensor(path, &name, leaf)?;
        if !wanted(&name) {
            return Ok(());
        }
        if catalog.has(&name) || catalog.state.entries.contains_key(&name) {
            return Err(name_clash(path, &name));
        }
        let Value::Tensor(array) = leaf else {
            return add_entry(catalog, path, keys, leaf);
        };
        if array.is_complex {
            catalog.state.complex.insert(name.clone());
        }
        if keys.len() > 1 {
            let keys = Value::tuple(keys.to_vec());
            catalog.state.nesting.insert(name.clone(), keys);
        }
        catalog.add(path, &name, array.parts[0].clone())
    })
}

/// One file, taken as it is stored.
pub fn read(catalog: &mut Catalog, path: &Path) -> Result<()> {
    let value = torch_file::open(&mut catalog.sources, path, None)?;
    if matches!(value.form(), Some(Form::Call | Form::Instance)) && !value.is_dict() {
        let problem =
            format!("it holds a pickled {value} and not a state dict; save its state_dict()");
        return Err(Error::invalid(path, problem));
    }
    add_all(catalog, path, &value, |_| true)
}
