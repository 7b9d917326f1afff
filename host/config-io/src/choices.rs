//! The keys of a layout and of a job. Tables of runs, saved layouts and estimates share them.

use serde_json::{Map, Value, json};
use shardwright_cost_model::{
    ContextExchange, Dispatcher, ExpertOverlap, GraphCapture, Job, Layout, Lora, LoraTarget,
    Module, ModuleLayers, Offload, OffloadModule, PipelineSchedule, Planner, Precision, Recompute,
    Rejection, StageLayers, Zero,
};

use crate::Error;
use crate::input::{Fields, parse_count, unknown_name};

fn by_name<T: Copy + ToString>(what: &str, given: &str, all: &[T]) -> Result<T, String> {
    let names: Vec<String> = all.iter().map(T::to_string).collect();
    let spelt = given.trim().replace('_', "-");
    let place = names
        .iter()
        .position(|name| name.eq_ignore_ascii_case(&spelt));
    let known = || names.iter().map(String::as_str).collect::<Vec<_>>();
    place
        .map(|place| all[place])
        .ok_or_else(|| unknown_name(what, given, &known()))
}

fn named<T: Copy + ToString>(row: &Fields, key: &str, all: &[T]) -> Result<Option<T>, Error> {
    let given = row.text(key)?.map(|given| by_name(key, given, all));
    given.transpose().map_err(|problem| row.error(problem))
}

/// The items of a list that is typed as text, with or without brackets and quotes.
fn split_items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",;[]\"'".contains(c))
        .filter(|item| !item.is_empty())
}

/// A list, or in a spreadsheet's cell the text of one.
fn items(row: &Fields, key: &str) -> Result<Option<Vec<String>>, Error> {
    let spelt = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    Ok(match row.get(key) {
        None => None,
        Some(Value::Array(values)) => Some(values.iter().map(spelt).collect()),
        Some(Value::Object(_)) => return Err(row.error(format!("{key} must be a list"))),
        Some(value) => Some(split_items(&spelt(value)).map(str::to_owned).collect()),
    })
}

fn set_of<T: Copy + ToString, S: FromIterator<T>>(
    row: &Fields,
    key: &str,
    all: &[T],
) -> Result<Option<S>, Error> {
    let members = |items: Vec<String>| items.iter().map(|item| by_name(key, item, all)).collect();
    items(row, key)?
        .map(members)
        .transpose()
        .map_err(|problem: String| row.error(problem))
}

/// The counts in a list under `key`.
pub(crate) fn counts(row: &Fields, key: &str) -> Result<Option<Vec<u32>>, Error> {
    let counts = items(row, key)?.map(|items| items.iter().map(|item| parse_count(item)).collect());
    counts
        .transpose()
        .map_err(|error| row.error(format!("{key} must be a list of whole numbers: {error}")))
}

/// Reads in how many layers of each stage some modules are recomputed, from text such as
/// `activation=8,4,4,1 mlp=2`, or from a JSON object of lists.
///
/// ```
/// use shardwright_cost_model::Module;
///
/// let layers = shardwright_config_io::parse_module_layers("activation=8,4 mlp=2")?;
/// assert_eq!([layers.on(Module::Activation, 1), layers.on(Module::Norm, 1)], [Some(4), None]);
/// # Ok::<(), shardwright_config_io::Error>(())
/// ```
///
/// # Errors
/// If a module is unknown or has no count, or a count is not a whole number up to 255.
pub fn parse_module_layers(text: &str) -> Result<ModuleLayers, Error> {
    let refused =
        |problem: &dyn std::fmt::Display| Error::invalid("recompute_module_layers", problem);
    let plain = text.replace(['=', ':', '{', '}'], " ");
    let mut lists: Vec<(Module, Vec<u32>)> = Vec::new();
    for item in split_items(&plain) {
        match (lists.last_mut(), item.starts_with(char::is_alphabetic)) {
            (Some((_, counts)), false) => {
                counts.push(parse_count(item).map_err(|error| refused(&error))?)
            }
            _ => lists.push((
                by_name("module", item, Module::ALL).map_err(|problem| refused(&problem))?,
                Vec::new(),
            )),
        }
    }
    lists.iter().try_fold(
        ModuleLayers::default(),
        |layers, (module, counts)| match counts[..] {
            [] => Err(refused(&format!(
                "{module} has no count; write it as {module}=2"
            ))),
            _ => layers
                .with(*module, counts)
                .map_err(|error| refused(&error)),
        },
    )
}

/// Every key of a layout but `stage_layers`, which needs the model. One that is left out means what
/// published runs imply.
pub(crate) fn layout(row: &Fields) -> Result<Layout, Error> {
    let degree = |key| Ok::<_, Error>(row.count(key)?.unwrap_or(1));
    let mut layout = Layout::default();
    layout.schedule =
        named(row, "pipeline_schedule", PipelineSchedule::ALL)?.unwrap_or(layout.schedule);
    layout.tp = degree("tp")?;
    layout.cp = degree("cp")?;
    layout.pp = degree("pp")?;
    layout.vpp = row
        .count("vpp")?
        .unwrap_or(if layout.is_folded() { 2 } else { 1 });
    layout.ep = degree("ep")?;
    layout.micro_batch = degree("micro_batch")?;
    layout.etp = row
        .count("etp")?
        .unwrap_or(if layout.ep > 1 { 1 } else { layout.tp });
    let stage = row.count("zero")?.unwrap_or(1);
    layout.zero = *Zero::ALL
        .get(stage as usize)
        .ok_or_else(|| row.error(format!("zero is {stage}, and must be from 0 to 3")))?;
    layout.shard_group = row.count("shard_group")?;
    layout.sequence_parallel = row.flag("sequence_parallel")?.unwrap_or(true);
    layout.cp_exchange =
        named(row, "cp_exchange", ContextExchange::ALL)?.unwrap_or(layout.cp_exchange);
    layout.ulysses_degree = row.count("ulysses_degree")?;

    layout.recompute = named(row, "recompute", Recompute::ALL)?.unwrap_or(layout.recompute);
    layout.recompute_layers = row.count("recompute_layers")?;
    layout.recompute_modules = set_of(row, "recompute_modules", Module::ALL)?.unwrap_or_default();
    if let Some(lists) = row.get("recompute_module_layers") {
        let text = lists
            .as_str()
            .map_or_else(|| lists.to_string(), str::to_owned);
        layout.recompute_module_layers =
            parse_module_layers(&text).map_err(|error| row.error(error))?;
    }
    for &module in Module::ALL {
        if layout.recompute_module_layers.on(module, 0).is_some() {
            layout.recompute_modules = layout.recompute_modules.with(module);
        }
    }
    layout.reuse_fp32_param = row.flag("reuse_fp32_param")?.unwrap_or(false);
    layout.offload = named(row, "offload", Offload::ALL)?.unwrap_or(layout.offload);
    layout.offload_modules =
        set_of(row, "offload_modules", OffloadModule::ALL)?.unwrap_or_default();
    layout.offload_layers = row.count("offload_layers")?;
    layout.loss_chunks = row.count("loss_chunks")?;

    layout.expert_dispatcher = named(row, "expert_dispatcher", Dispatcher::ALL)?;
    layout.expert_overlap =
        named(row, "expert_overlap", ExpertOverlap::ALL)?.unwrap_or(layout.expert_overlap);
    layout.tp_overlap = row.flag("tp_overlap")?.unwrap_or(false);
    layout.graph_capture =
        named(row, "graph_capture", GraphCapture::ALL)?.unwrap_or(layout.graph_capture);
    Ok(layout)
}

/// The layout with these stage sizes, which it leaves unstated if they are the framework's own.
///
/// # Errors
/// If the layout cannot be estimated, or the sizes differ from the framework's and are too many.
pub fn with_stage_layers(
    planner: &Planner,
    layout: &Layout,
    sizes: &[u32],
) -> Result<Layout, Rejection> {
    let mut layout = *layout;
    layout.stage_layers = None;
    if !planner.stages(&layout)?.sizes().eq(sizes.iter().copied()) {
        layout.stage_layers = Some(StageLayers::new(sizes.iter().copied())?);
    }
    Ok(layout)
}

pub(crate) fn job(row: &Fields, layout: &Layout, dp: Option<u32>) -> Result<Job, Error> {
    let product = dp.and_then(|dp| {
        [layout.tp, layout.cp, layout.pp]
            .into_iter()
            .try_fold(dp, u32::checked_mul)
    });
    let devices = row.required("devices", |row, key| Ok(row.count(key)?.or(product)))?;
    let mut job = Job::bf16(
        devices,
        row.required("seq_len", Fields::count)?,
        row.required("global_batch", Fields::count)?,
    );
    job.precision = named(row, "precision", Precision::ALL)?.unwrap_or(job.precision);
    job.flash_attention = row.flag("flash_attention")?.unwrap_or(true);
    job.overlap = row.flag("comm_overlap")?.unwrap_or(true);
    job.expert_skew = row.number("expert_skew")?.unwrap_or(1.0);
    job.mtp_layers = row.count("mtp_layers")?.unwrap_or(0);
    job.bf16_moments = match row.count("optimizer_state_bytes")? {
        None | Some(12) => false,
        Some(8) => true,
        Some(bytes) => {
            return Err(row.error(format!(
                "optimizer_state_bytes is {bytes}, and must be 12 or 8"
            )));
        }
    };
    job.gradient_bytes = row.count("gradient_bytes")?;
    job.fp8_weights = row.flag("fp8_weights")?.unwrap_or(false);
    job.expert_capacity = row.number("expert_capacity")?;
    job.forced_balance = row.flag("forced_balance")?;
    job.document_len = row.count("document_len")?;
    job.packed = row.flag("packed")?.unwrap_or(job.document_len.is_some());
    job.lora = row
        .count("lora_rank")?
        .filter(|&rank| rank > 0)
        .map(Lora::of_rank);
    if let Some(lora) = &mut job.lora {
        lora.targets = set_of(row, "lora_targets", LoraTarget::ALL)?.unwrap_or(lora.targets);
    }
    Ok(job)
}

fn object(value: Value) -> Map<String, Value> {
    match value {
        Value::Object(keys) => keys,
        _ => Map::new(),
    }
}

/// A layout's choices under the keys of a table of runs. Those that it leaves to its framework are
/// null.
pub fn layout_keys(layout: &Layout, dp: u32) -> Map<String, Value> {
    let per_stage = |&module: &Module| {
        let counts = (0..layout.pp).map(|stage| layout.recompute_module_layers.on(module, stage));
        Some((
            module.name().to_owned(),
            json!(counts.collect::<Option<Vec<_>>>()?),
        ))
    };
    let module_layers: Map<_, _> = Module::ALL.iter().filter_map(per_stage).collect();
    object(json!({
        "tp": layout.tp,
        "pp": layout.pp,
        "vpp": layout.vpp,
        "dp": dp,
        "cp": layout.cp,
        "ep": layout.ep,
        "etp": layout.etp,
        "zero": layout.zero.stage(),
        "shard_group": layout.shard_group,
        "micro_batch": layout.micro_batch,
        "recompute": layout.recompute,
        "sequence_parallel": layout.sequence_parallel,
        "cp_exchange": layout.cp_exchange,
        "pipeline_schedule": layout.schedule,
        "offload": layout.offload,
        "stage_layers": layout.stage_layers,
        "recompute_layers": layout.recompute_layers,
        "recompute_modules": Some(layout.recompute_modules).filter(|modules| !modules.is_empty()),
        "recompute_module_layers": Some(module_layers).filter(|lists| !lists.is_empty()),
        "reuse_fp32_param": layout.reuse_fp32_param,
        "offload_modules": Some(layout.offload_modules).filter(|modules| !modules.is_empty()),
        "offload_layers": layout.offload_layers,
        "expert_dispatcher": layout.expert_dispatcher,
        "expert_overlap": layout.expert_overlap,
        "tp_overlap": layout.tp_overlap,
        "graph_capture": layout.graph_capture,
        "ulysses_degree": layout.ulysses_degree,
        "loss_chunks": layout.loss_chunks,
    }))
}

/// The settings of a job that change the numbers it computes, under the keys of a table of runs.
pub fn training_keys(job: &Job) -> Map<String, Value> {
    object(json!({
        "mtp_layers": job.mtp_layers,
        "optimizer_state_bytes": if job.bf16_moments { 8 } else { 12 },
        "gradient_bytes": job.gradient_bytes,
        "fp8_weights": job.fp8_weights,
        "expert_capacity": job.expert_capacity,
        "forced_balance": job.forced_balance,
        "packed": job.packed,
        "document_len": job.document_len,
        "lora_rank": job.lora.map(|lora| lora.rank),
        "lora_targets": job.lora.map(|lora| lora.targets),
    }))
}

/// The tags of a run that no key describes.
pub(crate) fn tags(row: &Fields) -> Vec<String> {
    items(row, "other").ok().flatten().unwrap_or_default()
}
