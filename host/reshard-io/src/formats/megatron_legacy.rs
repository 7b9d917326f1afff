//! Megatron's legacy form and MindSpeed-LLM's: a `torch.save` file for each model-parallel rank.
//!
//! The files do not say where their tensors belong. The degrees come from `args`, and each
//! tensor's cut from its name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::megatron_optimizer::{self, RankState};
use crate::error::{Error, Result};
use crate::format::Found;
use crate::megatron::flat::Parameter;
use crate::megatron::names::{LAYERS, numbered};
use crate::megatron::{self, Args, Cut, Dialect, Grid, Holder, Position};
use crate::optimizer::unmatched;
use crate::pickle::Value;
use crate::state_dict::Entry;
use crate::torch::{file as torch_file, nested};
use crate::{Catalog, Format};

/// What is kept of one rank's file until the layers of all stages have been counted.
struct RankFile {
    path: PathBuf,
    holder: Holder,
    /// The state dict of each virtual stage.
    chunks: Vec<Value>,
    state: RankState,
}

fn is_chunk(key: &str) -> bool {
    key.strip_prefix("model")
        .is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit()))
}

pub(super) fn read(catalog: &mut Catalog, folder: &Path, names: &[String]) -> Result<Found> {
    let folders = Vec::from_iter(names.iter().filter(|name| name.starts_with("mp_rank_")));
    let first = open(catalog, folder, folders[0], megatron::RANK_FILE)?;
    let args = Args::of(&first);
    if args.count("tensor_model_parallel_size").is_none() && folders.len() > 1 {
        let problem = "its args lack tensor_model_parallel_size, and the folders' names do not tell the degrees apart";
        return Err(Error::invalid(folder, problem));
    }
    let grid = Grid::of(&args);
    let fault = |problem| Error::invalid(folder, problem);
    let holders = grid.holders().map_err(fault)?;
    let of_stage = |stage| holders.iter().map(move |&holder| (stage, holder));

    let mut files = Vec::new();
    for (stage, holder) in (0..grid.pp).flat_map(of_stage) {
        let name = grid.folder(stage, holder);
        let saved = if name == *folders[0] {
            first.clone()
        } else {
            open(catalog, folder, &name, megatron::RANK_FILE)?
        };
        let path = folder.join(&name).join(megatron::RANK_FILE);
        let is_as_old = saved.get("iteration").int() == first.get("iteration").int();
        if Grid::of(&Args::of(&saved)) != grid || !is_as_old {
            let other = folders[0];
            let problem =
                format!("it and {other} are from different saves; remove the stale files");
            return Err(Error::invalid(&path, problem));
        }
        let chunks = model_chunks(&saved, &path)?;
        if !saved.get("rng_state").is_none() {
            let states = Entry::Parsed(Value::list([saved.get("rng_state").clone()]));
            let entry = megatron::rng_entry(stage, holder.tp, &grid);
            catalog.state.entries.entry(entry).or_insert(states);
        }
        let mut state = RankState {
            stage,
            chunks: Vec::new(),
            optimizer: saved.get("optimizer").clone(),
            flat: Value::None,
        };
        if path.with_file_name(megatron::OPTIMIZER_FILE).exists() {
            state.flat = open(catalog, folder, &name, megatron::OPTIMIZER_FILE)?;
        }
        files.push(RankFile {
            path,
            holder,
            chunks,
            state,
        });
    }
    if let strays @ 1.. = folders.len().saturating_sub(files.len()) {
        let problem = format!(
            "{strays} of its mp_rank folders are not of the degrees in its args; remove the stale ones"
        );
        return Err(Error::invalid(folder, problem));
    }
    let common = Entry::Parsed(Value::list([common_part(&first)]));
    let entries = &mut catalog.state.entries;
    entries.insert(megatron::COMMON_ENTRY.into(), common);

    super::torch_dist::read_progress(catalog, folder)?;

    let layers = number_layers(&files, &args);
    let held = layers.len();
    if let Some(stated) = args.layers().filter(|&stated| stated as usize != held) {
        let problem = format!("its files hold {held} layers, and its args say {stated}");
        return Err(Error::incomplete(folder, problem));
    }
    let join = |file| join(catalog, file, &args, &layers);
    let ranks = files.into_iter().map(join).collect::<Result<Vec<_>>>()?;
    let format = if args.is_mindspeed() {
        Format::MindSpeed
    } else {
        Format::MegatronLegacy
    };
    if ranks.iter().all(|rank| rank.optimizer.is_none()) {
        return Ok(format.into());
    }
    let folder = folder.to_owned();
    let fault = move |problem| unmatched(&folder, problem);
    Ok(format.with_packed(move || megatron_optimizer::unpack(&ranks, &args).map_err(&fault)))
}

/// Reads `file` in the subfolder of one rank.
fn open(catalog: &mut Catalog, folder: &Path, subfolder: &str, file: &str) -> Result<Value> {
    let path = folder.join(subfolder).join(file);
    if !path.exists() {
        let problem = format!("{subfolder}/{file} is missing");
        return Err(Error::incomplete(folder, problem));
    }
    torch_file::open(&mut catalog.sources, &path, None)
}

/// The state dicts under `model`, or under `model0`, `model1` and so on, in that order.
fn model_chunks(saved: &Value, path: &Path) -> Result<Vec<Value>> {
    let mut chunks = Vec::from_iter(saved.named().filter(|(key, _)| is_chunk(key)));
    chunks.sort_by_key(|(key, _)| (key.len(), *key));
    if chunks.is_empty() || !chunks[0].1.get("language_model").is_none() {
        let problem =
            "it holds no Megatron-Core model; the older `language_model` layers are not supported";
        return Err(Error::invalid(path, problem));
    }
    Ok(chunks.into_iter().map(|(_, chunk)| chunk.clone()).collect())
}

/// What is the same in every rank's file: the arguments, the iteration and the schedule.
fn common_part(saved: &Value) -> Value {
    let is_own = |key| is_chunk(key) || ["optimizer", "rng_state"].contains(&key);
    let common = saved.named().filter(|(key, _)| !is_own(key));
    Value::dict(common.map(|(key, value)| (key, value.clone())))
}

/// The number in the whole model of each layer, by its stage, its chunk and its number there.
/// Counting the layers that are present covers uneven stages and empty slots alike.
fn number_layers(files: &[RankFile], args: &Args) -> BTreeMap<(u32, usize, u32), u32> {
    // DualPipeV's second chunks run back from the last stage to the first.
    let turns_back = args.get("schedules_method").text() == Some("dualpipev");
    let mut present = BTreeSet::new();
    for file in files {
        for (chunk, tensors) in file.chunks.iter().enumerate() {
            let stage = file.state.stage;
            let runs_back = turns_back && chunk % 2 == 1;
            let place = if runs_back { u32::MAX - stage } else { stage };
            let tensors = tensors.named().filter(|(_, value)| value.view().is_some());
            let locals = tensors.filter_map(|(name, _)| numbered(name, LAYERS));
            present.extend(locals.map(|(local, _)| (chunk, place, local, stage)));
        }
    }
    let key = |(chunk, _, local, stage)| (stage, chunk, local);
    present.into_iter().map(key).zip(0..).collect()
}

/// Adds a rank's tensors to the whole ones.
fn join(
    catalog: &mut Catalog,
    file: RankFile,
    args: &Args,
    layers: &BTreeMap<(u32, usize, u32), u32>,
) -> Result<RankState> {
    let RankFile {
        path, mut state, ..
    } = file;
    let position = Position {
        grid: Grid::of(args),
        holder: file.holder,
        dialect: Dialect::of(args),
        experts: args.count("num_experts").unwrap_or(0),
    };
    for (chunk, tensors) in file.chunks.iter().enumerate() {
        let mut parameters = Vec::new();
        // Transformer Engine's `_extra_state` holds fp8 scales, which are measured again.
        let is_kept = |(name, _): &(&str, _)| !name.ends_with("_extra_state");
        for (name, value) in tensors.named().filter(is_kept) {
            nested::refuse_unread_tensor(&path, name, value)?;
            let Some(view) = value.view() else {
                let entry = (!value.is_none()).then(|| (name.into(), Entry::Parsed(value.clone())));
                catalog.state.entries.extend(entry);
                continue;
            };
            let local = numbered(name, LAYERS);
            let layer = local.map_or(0, |(local, _)| layers[&(state.stage, chunk, local)]);
            let slot = position.slot(name, layer);
            let slot = slot.map_err(|problem| Error::invalid(&path, problem))?;
            let is_unknown = Cut::of(&slot.wholes[0], &position.dialect).is_none();
            if is_unknown && position.grid.tp > 1 && !catalog.has(&slot.wholes[0]) {
                catalog.notes.push(format!(
                    "how TP cuts tensor {name:?} is not known, so it is taken for a copy and its copies must agree"
                ));
            }
            let fault = |problem| Error::invalid(&path, Error::tensor(name, problem));
            for (whole, part) in slot.give(view, &view.shape).map_err(fault)? {
                catalog.add(&path, &whole, part)?;
            }
            if !state.optimizer.is_none() {
                let (dtype, shape) = (view.dtype, view.shape);
                parameters.push(Parameter { slot, dtype, shape });
            }
        }
        state.chunks.push(parameters);
    }
    Ok(state)
}
