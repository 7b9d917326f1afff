//! Tables of training runs.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use shardwright_cost_model::{
    ContextExchange, ExpertOverlap, Framework, Layout, Model, Module, Offload, OffloadModule,
    Planner, Profile, RecomputeMode, Run, Zero,
};
use shardwright_topology::{Bandwidth, Bytes, Cluster, Link, Machine, Seconds};

use crate::input::{Fields, parse_json, read_text};
use crate::keys::{self, JobKeys, LayoutKeys, TrainingKeys, split_items};
use crate::table::{Record, records};
use crate::{ClusterConfig, Error, ModelConfig, columns, framework_named};

pub(crate) const RUNS_LIMIT: Bytes = Bytes(256 << 20);

/// The keys that are read beside those of a [`Recipe`].
const OTHER_KEYS: &str = "id model cluster framework machine other inter_node_gbit status step_seconds \
    peak_memory_gib memory_kind time_noisy recipe_complete";
/// Keys of published tables that say where a run comes from, or what else was logged.
const DESCRIPTIVE_KEYS: &str = "source sweep release date step_from oom_confirmed resident_gib \
    published_tokens_per_second unit_inferred tflops_with_real_routing loss mfu tflops tokens_per_second";

/// One row of a table of runs. A bad row spoils no other.
#[derive(Debug)]
#[non_exhaustive]
pub struct RunRow {
    /// Its `id`, or else its position from 1.
    pub id: Value,
    /// The run, under its framework's built-in profile or else the default one. It can be
    /// estimated.
    pub run: Result<Run, Error>,
    /// What had to be assumed.
    pub warnings: Vec<String>,
    /// The config and the cluster file that it names.
    pub files: Vec<PathBuf>,
}

/// Reads a table of runs. A `model` or `cluster` that is a path is looked for from the table's
/// folder.
///
/// # Errors
/// If it cannot be read, or as [`parse_runs`].
pub fn read_runs(path: impl AsRef<Path>) -> Result<Vec<RunRow>, Error> {
    let path = path.as_ref();
    let text = read_text(path, RUNS_LIMIT)?;
    let folder = path.parent().unwrap_or(path);
    rows(&text, &path.display().to_string(), Some(folder))
}

/// Reads runs from JSON lines, a JSON list or CSV. It opens no file, so rows must spell out their
/// models and use preset clusters.
///
/// # Errors
/// If the text is no such table, or has no rows. The message names `place`.
pub fn parse_runs(text: &str, place: &str) -> Result<Vec<RunRow>, Error> {
    rows(text, place, None)
}

fn rows(text: &str, place: &str, folder: Option<&Path>) -> Result<Vec<RunRow>, Error> {
    let mut read = keys::names::<Recipe>();
    read.extend(OTHER_KEYS.split_whitespace());
    let descriptive = Vec::from_iter(DESCRIPTIVE_KEYS.split_whitespace());
    let row = |(position, Record { place, value }): (u64, Record)| {
        let given = value.as_ref().map_or(&Value::Null, |value| &value["id"]);
        let id = if given.is_null() {
            position.into()
        } else {
            given.clone()
        };
        let mut warnings = Vec::new();
        let named = |key| Some(folder?.join(value.as_ref().ok()?[key].as_str()?));
        let files = [
            named("model").map(|path| ModelConfig::file(&path)),
            named("cluster"),
        ];
        let files = files
            .into_iter()
            .flatten()
            .filter(|path| path.is_file())
            .collect();
        let run = value.and_then(|value| {
            columns::check(&value, &read, &descriptive, &mut warnings)
                .map_err(|problem| Error::invalid(&place, problem))?;
            run(&value, &place, folder, &mut warnings)
        });
        RunRow {
            id,
            run,
            warnings,
            files,
        }
    };
    let rows: Vec<_> = (1..)
        .zip(records(text, place, "cluster")?)
        .map(row)
        .collect();
    if rows.is_empty() {
        Err(Error::invalid(place, "the table has no runs"))
    } else {
        Ok(rows)
    }
}

/// The keys of a row that say what was run.
#[derive(Deserialize)]
struct Recipe {
    dp: Option<u32>,
    #[serde(rename = "..layout")]
    layout: LayoutKeys,
    #[serde(rename = "..job")]
    job: JobKeys,
    #[serde(rename = "..training")]
    training: TrainingKeys,
}

fn run(
    value: &Value,
    place: &str,
    folder: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<Run, Error> {
    let row = &Fields::new(value, place)?;
    if value["id"].is_string() {
        // Two ids that differ only in letters that could not be decoded would pass for one.
        row.text("id")?;
    }
    let config = model(row, folder)?;
    warnings.extend_from_slice(config.warnings());
    let framework = row.text("framework")?.map_or(Framework::Generic, |name| {
        framework_named(name).unwrap_or_else(|_| {
            warnings.push(format!("framework {name:?} has no profile of its own"));
            Framework::Generic
        })
    });
    let mut recipe: Recipe = keys::read_known(value).map_err(|error| row.error(error))?;
    let (dp, lists_stages) = (recipe.dp, recipe.layout.stage_layers.is_some());
    fill_in(&mut recipe);
    follow_tags(row, &mut recipe.layout);
    let job = recipe
        .job
        .job(&recipe.training)
        .map_err(|problem| row.error(problem))?;
    let cluster = cluster(row, folder, warnings)?;
    let planner = Planner::new(config.model(), &cluster, &job, &Profile::of(framework));
    let planner = planner.map_err(|error| row.error(error))?;
    let mut layout = recipe
        .layout
        .layout(&planner)
        .map_err(|error| row.error(error))?;
    let estimate = planner
        .estimate(&layout)
        .map_err(|error| row.error(error))?;
    if let Some(dp) = dp.filter(|&dp| dp != estimate.dp) {
        return Err(row.error(format!(
            "dp is {dp}, but tp, cp and pp leave {} of the {} devices",
            estimate.dp, job.devices
        )));
    }
    if row.is_null("vpp") && !lists_stages && !layout.is_folded() {
        layout.vpp = usual_vpp(config.model(), &layout, estimate.micro_batches);
    }
    if row.is_null("recompute") && framework == Framework::MegatronCore && job.overlap {
        assume_tuned(row, &mut layout);
    }
    measured(row, Run::unmeasured(planner, layout), warnings)
}

/// Gives the keys that a row leaves out the values that published runs imply, where those are not a
/// layout's own defaults.
fn fill_in(
    Recipe {
        dp, layout, job, ..
    }: &mut Recipe,
) {
    let pp = *layout.pp.get_or_insert(1);
    let listed_vpp = layout
        .stage_layers
        .as_ref()
        .map(|sizes| (sizes.len() as u32 / pp.max(1)).max(1));
    layout.vpp = layout.vpp.or(listed_vpp);
    layout.etp = layout.etp.or((layout.ep > Some(1)).then_some(1));
    layout.zero.get_or_insert(Zero::Optimizer.stage());
    layout.cp_exchange.get_or_insert(ContextExchange::Ring);
    layout.offload.get_or_insert(Offload::None);
    // Most measured runs are older than torchtitan's habit of chunking its loss.
    layout.loss_chunks.get_or_insert(1);
    // A column has a value in every row, so here `none` means none but the layers and modules beside it.
    layout
        .recompute
        .take_if(|mode| *mode == RecomputeMode::None);
    let mut degrees = [layout.tp, layout.cp, layout.pp].into_iter().flatten();
    job.devices = job
        .devices
        .or(dp.and_then(|dp| degrees.try_fold(dp, u32::checked_mul)));
}

/// A measurement, which must be above 0.
pub(crate) fn positive(row: &Fields, key: &str) -> Result<Option<f64>, Error> {
    match row.number(key)? {
        Some(value) if value <= 0.0 => {
            Err(row.error(format!("{key} is {value}, and must be above 0")))
        }
        value => Ok(value),
    }
}

/// The run, with what the row says was measured of it.
fn measured(row: &Fields, mut run: Run, warnings: &mut Vec<String>) -> Result<Run, Error> {
    match row.choice("status", &[("ok", true), ("oom", false)]) {
        Ok(fitted) => run.fitted = fitted,
        Err(unknown) => {
            warnings.push(format!("{unknown}; its measurements are not used"));
            return Ok(run);
        }
    }
    if run.fitted != Some(false) {
        // That it fitted says little when the source does not know what was sharded or recomputed.
        let is_known = !row.is_null("zero")
            && !row.is_null("recompute")
            && row.flag("recipe_complete")? != Some(false);
        run.fitted = run.fitted.filter(|_| is_known);
        let steady = row.flag("time_noisy")? != Some(true);
        run.step_time = positive(row, "step_seconds")?
            .filter(|_| steady)
            .map(Seconds);
        let memory = positive(row, "peak_memory_gib")?
            .map(|gib| Bytes((gib * Bytes::from_gib(1).0 as f64) as u64));
        match row.get("memory_kind").and_then(Value::as_str) {
            Some("first_step") => run.first_step_memory = memory,
            _ => run.peak_memory = memory,
        }
    }
    Ok(run)
}

/// A Megatron run whose recomputation is unknown was published with its degrees alone. Such runs are
/// tuned recipes, which overlap what they can.
fn assume_tuned(row: &Fields, layout: &mut Layout) {
    if row.get("tp_overlap").is_none() {
        layout.tp_overlap = layout.tp > 1 && layout.sequence_parallel;
    }
    if row.get("expert_overlap").is_none() && layout.ep > 1 && (layout.pp == 1 || layout.vpp > 1) {
        layout.expert_overlap = ExpertOverlap::AcrossMicroBatches;
    }
}

/// MindSpeed's zero-memory levels are tags of a run, and modules here.
fn follow_tags(row: &Fields, layout: &mut LayoutKeys) {
    let tags = row.get("other").map(Value::to_string).unwrap_or_default();
    let Some(level) = split_items(&tags).find_map(|tag| tag.strip_prefix("moe-zero-memory-level"))
    else {
        return;
    };
    let recomputes_all =
        layout.recompute == Some(RecomputeMode::Full) && layout.recompute_layers.is_none();
    if !recomputes_all {
        layout
            .recompute_modules
            .get_or_insert_default()
            .extend([Module::Activation, Module::Dispatch]);
    }
    if level == "1" {
        layout
            .offload_modules
            .get_or_insert_default()
            .push(OffloadModule::ActivationInput);
        let has_optimizer = layout.offload.is_some_and(Offload::optimizer);
        layout.offload = Some(if has_optimizer {
            Offload::Both
        } else {
            Offload::Activations
        });
    }
}

/// The preset for the `machine` that a row names, where `ascend-a2` stands for several.
fn on_machine<'a>(cluster: &'a str, row: &Fields, warnings: &mut Vec<String>) -> &'a str {
    let is_family = cluster.trim().eq_ignore_ascii_case("ascend-a2");
    let machine = row.get("machine").and_then(Value::as_str);
    let Some(machine) = machine.filter(|_| is_family) else {
        return cluster;
    };
    let plain = machine.replace(|c: char| !c.is_alphanumeric(), "");
    match plain.to_lowercase() {
        name if name.starts_with("atlas900") => "atlas-900-a2",
        name if name.starts_with("atlas800t") => "atlas-800t-a2",
        _ => {
            warnings.push(format!(
                "the machine {machine:?} has no preset of its own; using ascend-a2"
            ));
            cluster
        }
    }
}

/// A source that says it does not know `vpp` is taken to interleave as tuned recipes do, up to four
/// ways.
fn usual_vpp(model: &Model, layout: &Layout, micro_batches: u32) -> u32 {
    let interleaves = layout.pp > 1 && micro_batches.is_multiple_of(layout.pp);
    if interleaves {
        (model.architecture().layers / layout.pp).clamp(1, 4)
    } else {
        1
    }
}

/// The model is an object, that object as text, a path, or columns of the row itself.
pub(crate) fn model(row: &Fields, folder: Option<&Path>) -> Result<ModelConfig, Error> {
    match (row.get("model"), folder) {
        (Some(Value::Object(_)), _) => {
            ModelConfig::from_row(&row.required("model", Fields::object)?)
        }
        _ if row.get("model_type").is_some() => ModelConfig::from_row(row),
        (Some(Value::String(text)), _) if text.starts_with('{') => {
            let config = parse_json(text, "model")
                .and_then(|value| ModelConfig::from_row(&Fields::new(&value, "model")?));
            config.map_err(|error| row.error(error))
        }
        (Some(Value::String(path)), Some(folder)) => {
            ModelConfig::read(folder.join(path)).map_err(|error| row.error(error))
        }
        _ => Err(row
            .error("model is missing; give the keys of its config.json, or the path of that file")),
    }
}

fn cluster(
    row: &Fields,
    folder: Option<&Path>,
    warnings: &mut Vec<String>,
) -> Result<Cluster, Error> {
    let name = on_machine(row.required("cluster", Fields::text)?, row, warnings);
    let file = folder.map(|folder| folder.join(name));
    let cluster = match (crate::cluster::preset(name), file) {
        (Ok(preset), _) => preset.cluster(),
        (Err(_), Some(path)) if path.is_file() => *ClusterConfig::load(path)
            .map_err(|error| row.error(error))?
            .cluster(),
        (Err(problem), _) => return Err(row.error(problem)),
    };
    let machine = cluster.machine();
    let gbit = row.number("inter_node_gbit")?;
    let Some((gbit, per_server)) = gbit.zip(machine.levels().per_server()) else {
        return Ok(cluster);
    };
    let mut links = machine.links().to_vec();
    if let [_, .., network] = &mut links[..] {
        *network = Bandwidth::from_gb_per_s(gbit / 8.0 / f64::from(per_server))
            .and_then(|bandwidth| {
                Link::new(bandwidth, network.latency())?.with_efficiency(network.efficiency())
            })
            .map_err(|_| row.error(format!("inter_node_gbit is {gbit}, and must be above 0")))?;
    }
    let rewired = Machine::new(*machine.levels(), &links).map_err(|error| row.error(error))?;
    let host_link = machine.host_link();
    let rewired = host_link.map_or(rewired, |&link| rewired.with_host_link(link));
    Ok(Cluster::new(rewired, *cluster.device()))
}
