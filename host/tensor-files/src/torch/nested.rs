//! A nested dict in a `torch.save` file, as tensors and entries under dotted names.

use std::path::Path;

use super::file as torch_file;
use crate::error::{Error, Result};
use crate::pickle::{Form, Value};
use crate::state_dict::Entry;
use crate::state_dict::{Catalog, MAX_TENSORS};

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
        leaves(child, keys, found).map(|()| drop(keys.pop()))
    };
    if value.is_dict() {
        value
            .pairs()
            .iter()
            .try_for_each(|(key, child)| visit(key.clone(), child))
    } else if has_branches(value) {
        (0u64..)
            .zip(value.items())
            .try_for_each(|(index, child)| visit(index.into(), child))
    } else {
        found(keys, value)
    }
}

fn dotted(keys: &[Value]) -> String {
    let words = keys
        .iter()
        .map(|key| key.text().map_or_else(|| key.to_string(), str::to_owned));
    Vec::from_iter(words).join(".")
}

/// Refuses a tensor of a kind that was not understood, so that it is not taken for a setting.
pub fn refuse_unread_tensor(path: &Path, name: &str, value: &Value) -> Result<()> {
    match value.class() {
        Some(class) if class.starts_with("_rebuild") || class == "ShardedTensor" => {
            let kind = value
                .argument(1)
                .name()
                .filter(|_| class == "_rebuild_from_type_v2")
                .unwrap_or(class);
            Err(Error::invalid(
                path,
                Error::tensor(
                    name,
                    format!("it is not a plain tensor or a DTensor, but made by {kind:?}"),
                ),
            ))
        }
        _ => Ok(()),
    }
}

fn add_entry(catalog: &mut Catalog, path: &Path, keys: &[Value], value: &Value) -> Result<()> {
    if catalog.state.entries.len() == MAX_TENSORS {
        return Err(Error::invalid(
            path,
            format!("a checkpoint may have at most {MAX_TENSORS} entries"),
        ));
    }
    catalog
        .state
        .entries
        .insert(dotted(keys), Entry::Parsed(value.clone()));
    catalog
        .state
        .nesting
        .insert(dotted(keys), Value::tuple(keys.to_vec()));
    Ok(())
}

/// Keeps every leaf as an entry, tensors too: the state of a scheduler or of a random generator.
pub fn add_entries(
    catalog: &mut Catalog,
    path: &Path,
    under: &[&str],
    value: &Value,
) -> Result<()> {
    let mut keys = Vec::from_iter(under.iter().map(|&key| key.into()));
    leaves(value, &mut keys, &mut |keys, leaf| {
        add_entry(catalog, path, keys, leaf)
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
        let name = if keys.is_empty() {
            "tensor".into()
        } else {
            dotted(keys)
        };
        refuse_unread_tensor(path, &name, leaf)?;
        if !wanted(&name) {
            return Ok(());
        }
        if catalog.has(&name) || catalog.state.entries.contains_key(&name) {
            return Err(Error::invalid(
                path,
                format!("two of its values have the name {name:?}"),
            ));
        }
        let Value::Tensor(array) = leaf else {
            return add_entry(catalog, path, keys, leaf);
        };
        catalog
            .state
            .complex
            .extend(array.is_complex.then(|| name.clone()));
        catalog
            .state
            .nesting
            .extend((keys.len() > 1).then(|| (name.clone(), Value::tuple(keys.to_vec()))));
        catalog.add(path, &name, array.parts[0].clone())
    })
}

/// One file, taken as it is stored.
pub fn read(catalog: &mut Catalog, path: &Path) -> Result<()> {
    let value = torch_file::open(&mut catalog.sources, path, None)?;
    if matches!(value.form(), Some(Form::Call | Form::Instance)) && !value.is_dict() {
        return Err(Error::invalid(
            path,
            format!("it holds a pickled {value} and not a state dict; save its state_dict()"),
        ));
    }
    add_all(catalog, path, &value, |_| true)
}
