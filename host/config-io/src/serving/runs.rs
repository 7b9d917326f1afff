//! Tables of serving runs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use shardwright_cost_model::serving::{CacheType, ServingPlanner, ServingRun, WeightType};
use shardwright_topology::Seconds;

use crate::input::{Fields, read_text};
use crate::keys::{self, DeploymentKeys, WorkloadKeys};
use crate::runs::{RUNS_LIMIT, positive};
use crate::table::{Record, records};
use crate::{ClusterConfig, Error, ModelConfig, columns};

/// The keys that are read beside those of a deployment and a workload.
const OTHER_KEYS: &str = "id model hardware cluster tpot_ms ttft_ms tokens_per_s_per_device kv_tokens \
    throughput_derived";
/// Keys that say where a run comes from or what else was logged, and the other keys of our own estimates.
const DESCRIPTIVE_KEYS: &str = "source date ttft_median_ms tpot_is_median kv_gib weights_gib activations_gib \
    non_torch_gib starts why steady_ttft_ms tokens_per_s running bound step_ms kv_requests spare_gib fits \
    within_error rejected prefill_memory unmeasured warnings";

/// One row of a table of serving runs. A bad row spoils no other.
#[derive(Debug)]
#[non_exhaustive]
pub struct ServingRow {
    /// Its `id`, or else its position from 1.
    pub id: Value,
    /// Its `model`, `hardware` and `engine_version`, as it spells them.
    pub names: [Value; 3],
    /// The run, under the built-in profiles.
    pub run: Result<ServingRun, Error>,
    /// What had to be assumed.
    pub warnings: Vec<String>,
    /// The config and the cluster file that it names.
    pub files: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Stated {
    #[serde(rename = "..deployment")]
    deployment: DeploymentKeys,
    #[serde(rename = "..workload")]
    workload: WorkloadKeys,
}

/// Whether a file is a table of serving runs, and not of training runs. A pipe is not looked into, since it can be
/// read only once.
pub fn is_serving_table(path: impl AsRef<Path>) -> bool {
    let text = Some(path.as_ref())
        .filter(|path| path.is_file())
        .and_then(|path| read_text(path, RUNS_LIMIT).ok());
    let rows = text
        .and_then(|text| records(&text, "", "model").ok())
        .unwrap_or_default();
    let has = |row: &Value, keys: [&str; 3]| keys.iter().any(|key| row.get(key).is_some());
    let first = rows.iter().find_map(|row| row.value.as_ref().ok());
    first.is_some_and(|row| {
        has(row, ["engine", "input_len", "kv_tokens"])
            && !has(row, ["seq_len", "global_batch", "step_seconds"])
    })
}

/// Reads serving runs from JSON lines, a JSON list or CSV. A `model` or `hardware` that is a path is looked for
/// from the table's folder.
///
/// # Errors
/// If it cannot be read, is no such table, or has no rows.
pub fn read_serving_runs(path: impl AsRef<Path>) -> Result<Vec<ServingRow>, Error> {
    let path = path.as_ref();
    let place = path.display().to_string();
    let mut read = keys::names::<Stated>();
    read.extend(OTHER_KEYS.split_whitespace());
    let mut table = Table {
        folder: path.parent().unwrap_or(path),
        read,
        descriptive: DESCRIPTIVE_KEYS.split_whitespace().collect(),
        models: HashMap::new(),
    };
    let records = records(&read_text(path, RUNS_LIMIT)?, &place, "model")?;
    if records.is_empty() {
        return Err(Error::invalid(&place, "the table has no runs"));
    }
    Ok((1..)
        .zip(records)
        .map(|(position, record)| table.row(position, record))
        .collect())
}

struct Table<'a> {
    folder: &'a Path,
    read: Vec<&'static str>,
    descriptive: Vec<&'static str>,
    /// The configs that rows have named by their paths.
    models: HashMap<String, ModelConfig>,
}

impl Table<'_> {
    fn row(&mut self, position: u64, Record { place, value }: Record) -> ServingRow {
        let given = |key: &str| {
            value
                .as_ref()
                .ok()
                .and_then(|row| row.get(key))
                .filter(|value| !value.is_null())
        };
        let hardware = given("hardware").or(given("cluster"));
        let named = |value: Option<&Value>| Some(self.folder.join(value?.as_str()?));
        let files = [
            named(given("model")).map(|path| ModelConfig::file(&path)),
            named(hardware),
        ];
        let id = given("id").cloned().unwrap_or(position.into());
        let names = [given("model"), hardware, given("engine_version")]
            .map(|name| name.cloned().unwrap_or_default());
        let mut warnings = Vec::new();
        ServingRow {
            run: value.and_then(|value| self.run(&value, &place, &mut warnings)),
            id,
            names,
            warnings,
            files: files
                .into_iter()
                .flatten()
                .filter(|path| path.is_file())
                .collect(),
        }
    }

    fn model(&mut self, row: &Fields) -> Result<ModelConfig, Error> {
        let path = row
            .get("model")
            .and_then(Value::as_str)
            .filter(|_| row.get("model_type").is_none());
        if let Some(config) = path.and_then(|path| self.models.get(path)) {
            return Ok(config.clone());
        }
        let config = crate::runs::model(row, Some(self.folder))?;
        self.models
            .extend(path.map(|path| (path.to_owned(), config.clone())));
        Ok(config)
    }

    fn cluster(&self, row: &Fields) -> Result<ClusterConfig, Error> {
        let name = match (row.text("hardware")?, row.text("cluster")?) {
            (Some(hardware), Some(cluster)) if hardware != cluster => {
                return Err(row.error("hardware and cluster are the same key, but differ"));
            }
            (hardware, cluster) => hardware
                .or(cluster)
                .ok_or_else(|| row.error("hardware is missing"))?,
        };
        let file = self.folder.join(name);
        match ClusterConfig::of_preset(name) {
            Err(_) if file.is_file() => ClusterConfig::load(file).map_err(|error| row.error(error)),
            preset => preset.map_err(|problem| row.error(problem)),
        }
    }

    fn run(
        &mut self,
        value: &Value,
        place: &str,
        warnings: &mut Vec<String>,
    ) -> Result<ServingRun, Error> {
        let row = &Fields::new(value, place)?;
        let refuse = |problem: String| row.error(problem);
        columns::check(value, &self.read, &self.descriptive, warnings).map_err(refuse)?;
        if value["id"].is_string() {
            // Two ids that differ only in letters that could not be decoded would pass for one.
            row.text("id")?;
        }
        let (config, cluster) = (self.model(row)?, self.cluster(row)?);
        warnings.extend_from_slice(config.warnings());
        let stated: Stated = keys::read_known(value).map_err(|error| row.error(error))?;
        let (engine, weights) = stated.deployment.usual(&config, &cluster).map_err(refuse)?;
        let mut deployment = stated
            .deployment
            .deployment(engine, weights)
            .map_err(refuse)?;
        // Published runs of such weights nearly all have an fp8 cache, which their checkpoints ask for.
        let suggests_fp8 = matches!(
            weights,
            WeightType::Fp8 | WeightType::Nvfp4 | WeightType::Mxfp4
        );
        if stated.deployment.kv_dtype.is_none()
            && suggests_fp8
            && cluster.cluster().device().peak_fp8().is_some()
        {
            deployment.cache = CacheType::Fp8;
        }
        let workload = match stated.workload.load {
            Some(_) => stated.workload.workload().map_err(refuse)?,
            None => None,
        };
        let planner = ServingPlanner::new(config.served(), cluster.cluster());
        planner
            .estimate(&deployment, workload.as_ref())
            .map_err(|error| row.error(error))?;

        let mut run = ServingRun::unmeasured(planner, deployment, workload);
        let time = |key| Ok::<_, Error>(positive(row, key)?.map(|ms| Seconds(ms / 1e3)));
        run.tpot = time("tpot_ms")?;
        run.ttft = time("ttft_ms")?;
        run.cache_tokens = positive(row, "kv_tokens")?;
        // A throughput that was worked out from the two times says nothing more.
        let is_own = row.flag("throughput_derived")? != Some(true);
        run.tokens_per_second_per_device =
            positive(row, "tokens_per_s_per_device")?.filter(|_| is_own);
        if workload.is_none() && run.tpot.or(run.ttft).is_some() {
            warnings.push("a row has times but no load, so only its memory is estimated".into());
        }
        Ok(run)
    }
}
