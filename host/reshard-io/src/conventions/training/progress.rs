//! How far a Megatron run has come in its data.

use crate::conventions::state_dict::PROGRESS_ARGUMENTS;
use crate::error::{Error, Result};
use crate::megatron::{Args, COMMON_ENTRY, PROGRESS_ENTRIES, PROGRESS_FILE};
use crate::pickle::Value;
use crate::state_dict::Buffers;
use crate::{Checkpoint, Dtype};

/// The checkpoint's top dict, with the counts that 0.21 keeps beside it among its arguments, where every release
/// looks for them.
pub(super) fn common_of(source: &Checkpoint, resumes: bool) -> Result<Value> {
    let mut common = source
        .entry(COMMON_ENTRY)?
        .unwrap_or_default()
        .at(0)
        .clone();
    let mut args = Args::of(&common);
    let mut is_changed = false;
    for name in PROGRESS_ARGUMENTS {
        let entry = source
            .entry(&format!("{PROGRESS_ENTRIES}.{name}"))?
            .unwrap_or_default();
        if let Some(view) = entry
            .view()
            .filter(|view| view.dtype == Dtype::I64 && view.shape.elements() == 1)
        {
            source.stream(name, view.clone(), &mut Buffers::default(), |bytes| {
                args.set(name, Value::Int(i64::from_le_bytes(bytes.as_chunks().0[0])));
                Ok(())
            })?;
            is_changed = true;
        }
    }
    if is_changed {
        common.set("args", Value::instance("argparse", "Namespace", args.0));
    } else if resumes
        && args.has("world_size")
        && !args.has(PROGRESS_ARGUMENTS[0])
        && !args.is_set("no_save_optim")
    {
        let problem = format!("{PROGRESS_FILE} is missing, which has the run's place in its data");
        return Err(Error::incomplete(source.path(), problem).of_optimizer());
    }
    Ok(common)
}
