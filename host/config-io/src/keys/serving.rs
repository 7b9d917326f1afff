//! A deployment and its workload as flags, keywords, files, tables and reports spell them.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use shardwright_cost_model::serving::{
    CacheType, Deployment, Engine, Load, ModuleDegrees, Pool, Speculation, Speculator, WeightType,
    Worker, Workload,
};

#[cfg(feature = "clap")]
use super::flags::{Switch, one_of, positive};
use super::lenient::{read, split_items};
#[cfg(feature = "clap")]
use crate::input::parse_count;

crate::options! {
    /// The choices of a deployment that someone stated.
    #[heading = "Deployment"]
    #[derive(Serialize)]
    pub struct DeploymentKeys {
        /// The software that serves the model [default: vllm, or vllm-ascend on Ascend; `plan` tries others too]
        #[arg(long, value_name = "NAME", value_parser = one_of(Engine::ALL, Engine::name))]
        pub engine: Option<Engine>,
        /// Its release, such as 0.19.0 [default: the current one]
        #[arg(long, value_name = "VERSION")]
        pub engine_version: Option<String>,
        /// The type of the weights [default: the checkpoint's]
        #[arg(long, value_name = "TYPE", value_parser = one_of(WeightType::ALL, WeightType::name))]
        pub weight_dtype: Option<WeightType>,
        /// The type of the cache [default: 16 bits]
        #[arg(long, value_name = "TYPE", value_parser = one_of(CacheType::ALL, CacheType::name))]
        pub kv_dtype: Option<CacheType>,
        /// All devices, those for prefill included
        #[arg(long, value_name = "N", value_parser = positive)]
        pub devices: Option<u32>,
        /// Replicas; beside a prefill pool, decode workers
        #[arg(long, value_name = "N", value_parser = positive)]
        pub workers: Option<u32>,
        /// Attention's tensor degree
        #[arg(long, value_name = "N", value_parser = positive)]
        pub tp: Option<u32>,
        /// Attention's data degree; a worker has tp × dp × pp devices
        #[arg(long, value_name = "N", value_parser = positive)]
        pub dp: Option<u32>,
        /// Pipeline stages
        #[arg(long, value_name = "N", value_parser = positive)]
        pub pp: Option<u32>,
        /// Expert degree; each expert is cut tp × dp / ep ways
        #[arg(long, value_name = "N", value_parser = positive)]
        pub ep: Option<u32>,
        /// The degrees of o_proj, dense, shared, embed and lmhead, as in o_proj=8,lmhead=16
        #[serde(deserialize_with = "read_degrees")]
        #[arg(long, value_name = "MODULE=N", value_parser = parse_degrees)]
        pub module_tp: Option<ModuleDegrees>,
        /// Further copies of routed experts in each layer [default: as few as the engine needs]
        #[arg(long, value_name = "N", value_parser = parse_count)]
        pub redundant_experts: Option<u32>,
        /// Workers that only read prompts; 0 for none
        #[arg(long, value_name = "N", value_parser = parse_count)]
        pub prefill_workers: Option<u32>,
        /// Their tensor degree
        #[arg(long, value_name = "N", value_parser = positive)]
        pub prefill_tp: Option<u32>,
        /// Their data degree
        #[arg(long, value_name = "N", value_parser = positive)]
        pub prefill_dp: Option<u32>,
        /// Their expert degree
        #[arg(long, value_name = "N", value_parser = positive)]
        pub prefill_ep: Option<u32>,
        /// What drafts tokens
        #[arg(long, value_name = "KIND", value_parser = one_of(Speculator::ALL, Speculator::name))]
        pub speculative: Option<Speculator>,
        /// Tokens drafted in a step [default: 3]
        #[arg(long, value_name = "N", value_parser = positive)]
        pub draft_tokens: Option<u32>,
        /// The chance that a drafted token is accepted [default: the profile's]
        #[arg(long, value_name = "CHANCE")]
        pub acceptance: Option<f64>,
        /// The tokens that a step gains, in place of that chance
        #[arg(long, value_name = "TOKENS")]
        pub tokens_per_step: Option<f64>,
        /// The most requests that each attention rank runs at once
        #[arg(long, value_name = "N", value_parser = positive)]
        pub max_num_seqs: Option<u32>,
        /// The most tokens in its step
        #[arg(long, value_name = "N", value_parser = positive)]
        pub max_batched_tokens: Option<u32>,
        /// The longest request [default: that of the workload]
        #[arg(long, value_name = "N", value_parser = positive)]
        pub max_model_len: Option<u32>,
        /// The engine's own memory flag
        #[arg(long, value_name = "SHARE")]
        pub memory_fraction: Option<f64>,
        /// The router is forced to be even, as in some benchmarks
        #[arg(long, switch = true)]
        pub forced_balance: Option<bool>,
    }
}

crate::options! {
    /// The requests that a deployment gets.
    #[heading = "Workload"]
    #[derive(Serialize)]
    pub struct WorkloadKeys {
        /// How requests arrive [default: closed]
        #[arg(long, value_name = "KIND", value_parser = one_of(Load::ALL, Load::name))]
        pub load: Option<Load>,
        /// The mean tokens of a prompt
        #[arg(long, value_name = "I", value_parser = positive)]
        pub input_len: Option<u32>,
        /// The mean tokens of an answer
        #[arg(long, value_name = "O", value_parser = positive)]
        pub output_len: Option<u32>,
        /// Requests at once, over all workers [default: 1; `plan` finds the most]
        #[arg(long, value_name = "N", value_parser = positive)]
        pub concurrency: Option<u32>,
        /// Lengths are spread from 80% to 100% of a nominal one
        #[arg(long, switch = true)]
        pub lengths_vary: Option<bool>,
        /// The requests of the whole test, of which the first are its opening rush
        #[arg(long, value_name = "N", value_parser = positive)]
        pub requests: Option<u32>,
        /// The most requests that arrive in a second
        #[arg(long, value_name = "RATE")]
        pub request_rate: Option<f64>,
    }
}

impl DeploymentKeys {
    /// Every key of a deployment.
    pub fn of(deployment: &Deployment) -> Self {
        let Pool { workers, worker } = deployment.decode;
        let (prefill, drafts, limits) = (
            deployment.prefill,
            deployment.speculation,
            deployment.limits,
        );
        Self {
            engine: Some(deployment.engine),
            engine_version: deployment
                .release
                .map(|[major, minor]| format!("{major}.{minor}")),
            weight_dtype: Some(deployment.weights),
            kv_dtype: Some(deployment.cache),
            devices: Some(deployment.devices()),
            workers: Some(workers),
            tp: Some(worker.tp),
            dp: Some(worker.dp),
            pp: Some(worker.pp),
            ep: Some(worker.ep),
            module_tp: Some(worker.modules).filter(|&modules| modules != ModuleDegrees::default()),
            redundant_experts: worker.redundant_experts,
            prefill_workers: prefill.map(|pool| pool.workers),
            prefill_tp: prefill.map(|pool| pool.worker.tp),
            prefill_dp: prefill.map(|pool| pool.worker.dp),
            prefill_ep: prefill.map(|pool| pool.worker.ep),
            speculative: drafts.map(|drafts| drafts.method),
            draft_tokens: drafts.map(|drafts| drafts.draft_tokens),
            acceptance: drafts.and_then(|drafts| drafts.acceptance),
            tokens_per_step: drafts.and_then(|drafts| drafts.tokens_per_step),
            max_num_seqs: limits.max_num_seqs,
            max_batched_tokens: limits.max_batched_tokens,
            max_model_len: limits.max_model_len,
            memory_fraction: limits.memory_fraction,
            forced_balance: Some(deployment.forced_balance),
        }
    }

    /// Whether the keys ask for a prefill pool, rule one out, or leave that open.
    ///
    /// # Errors
    /// If they do both.
    pub fn is_disaggregated(&self) -> Result<Option<bool>, String> {
        let has_degrees = self
            .prefill_tp
            .or(self.prefill_dp)
            .or(self.prefill_ep)
            .is_some();
        match self.prefill_workers {
            Some(0) if has_degrees => {
                Err("prefill_workers is 0, but their degrees are given".into())
            }
            Some(workers) => Ok(Some(workers > 0)),
            None => Ok(has_degrees.then_some(true)),
        }
    }

    /// A deployment with these keys' types, speculation, limits and modules, on one device. `engine` and `weights`
    /// serve where the keys are silent.
    ///
    /// # Errors
    /// If two keys contradict each other.
    pub fn settings(&self, engine: Engine, weights: WeightType) -> Result<Deployment, String> {
        let mut deployment = Deployment::of(self.engine.unwrap_or(engine));
        deployment.release = self
            .engine_version
            .as_deref()
            .map(release)
            .transpose()?
            .flatten();
        deployment.weights = self.weight_dtype.unwrap_or(weights);
        deployment.cache = self.kv_dtype.unwrap_or(match deployment.weights {
            WeightType::Fp16 => CacheType::Fp16,
            _ => CacheType::Bf16,
        });
        deployment.decode.worker.modules = self.module_tp.unwrap_or_default();
        deployment.decode.worker.redundant_experts = self.redundant_experts;
        deployment.speculation = self.speculation()?;
        deployment.limits.max_num_seqs = self.max_num_seqs;
        deployment.limits.max_batched_tokens = self.max_batched_tokens;
        deployment.limits.max_model_len = self.max_model_len;
        deployment.limits.memory_fraction = self.memory_fraction;
        deployment.forced_balance = self.forced_balance == Some(true);
        Ok(deployment)
    }

    /// The same with its pools. A degree that is left out is 1, and `workers` takes the `devices` that remain.
    ///
    /// # Errors
    /// If two keys contradict each other, or the pools do not have that many `devices`.
    pub fn deployment(&self, engine: Engine, weights: WeightType) -> Result<Deployment, String> {
        let mut deployment = self.settings(engine, weights)?;
        let worker = &mut deployment.decode.worker;
        worker.tp = self.tp.unwrap_or(1);
        worker.dp = self.dp.unwrap_or(1);
        worker.pp = self.pp.unwrap_or(1);
        worker.ep = self.ep.unwrap_or(1);
        let size = worker.devices();
        if self.is_disaggregated()? == Some(true) {
            let mut worker = Worker::default();
            worker.tp = self.prefill_tp.unwrap_or(1);
            worker.dp = self.prefill_dp.unwrap_or(1);
            worker.ep = self.prefill_ep.unwrap_or(1);
            let workers = self.prefill_workers.unwrap_or(1);
            deployment.prefill = Some(Pool { workers, worker });
        }
        let for_prefill = deployment.prefill.map_or(0, |pool| pool.devices());
        let remaining = self
            .devices
            .and_then(|devices| devices.checked_sub(for_prefill)?.checked_div(size));
        deployment.decode.workers = self
            .workers
            .or(remaining.filter(|&workers| workers > 0))
            .unwrap_or(1);
        match self.devices {
            Some(devices) if devices != deployment.devices() && size > 0 => Err(format!(
                "devices is {devices}, but {} workers of tp × dp × pp = {size}, and {for_prefill} devices for \
                 prefill, make {}",
                deployment.decode.workers,
                deployment.devices()
            )),
            _ => Ok(deployment),
        }
    }

    fn speculation(&self) -> Result<Option<Speculation>, String> {
        let Some(method) = self.speculative else {
            return match (self.draft_tokens, self.acceptance.or(self.tokens_per_step)) {
                (None | Some(0), None) => Ok(None),
                _ => Err("draft_tokens, acceptance and tokens_per_step need speculative".into()),
            };
        };
        if self.acceptance.is_some() && self.tokens_per_step.is_some() {
            return Err("give either acceptance or tokens_per_step".into());
        }
        let mut drafts = Speculation::by(method);
        drafts.draft_tokens = self.draft_tokens.unwrap_or(drafts.draft_tokens);
        drafts.acceptance = self.acceptance;
        drafts.tokens_per_step = self.tokens_per_step;
        Ok(Some(drafts))
    }
}

impl WorkloadKeys {
    /// Every key of a workload.
    pub fn of(workload: &Workload) -> Self {
        Self {
            load: Some(workload.load),
            input_len: Some(workload.input_len),
            output_len: Some(workload.output_len),
            concurrency: Some(workload.concurrency),
            lengths_vary: Some(workload.lengths_vary),
            requests: workload.requests,
            request_rate: workload.request_rate,
        }
    }

    /// The workload, or `None` if no key is given.
    ///
    /// # Errors
    /// If a length is missing.
    pub fn workload(&self) -> Result<Option<Workload>, String> {
        if *self == Self::default() {
            return Ok(None);
        }
        let load = self.load.unwrap_or(Load::Closed);
        let is_one_step = matches!(load, Load::DecodeOnly | Load::PrefillOnly);
        let input_len = self.input_len.ok_or("input_len is missing")?;
        let output_len = self
            .output_len
            .or(is_one_step.then_some(1))
            .ok_or("output_len is missing")?;
        let mut workload = Workload::closed(input_len, output_len, self.concurrency.unwrap_or(1));
        workload.load = load;
        workload.lengths_vary = self.lengths_vary == Some(true);
        workload.requests = self.requests;
        workload.request_rate = self.request_rate;
        Ok(Some(workload))
    }
}

/// The major and minor number of a version. That of a Dynamo image says nothing of the engine's own.
fn release(version: &str) -> Result<Option<[u32; 2]>, String> {
    let plain = version.trim().to_lowercase();
    if ["dynamo", "nightly", "main", "latest"]
        .iter()
        .any(|word| plain.starts_with(word))
    {
        return Ok(None);
    }
    let mut numbers = plain
        .trim_start_matches('v')
        .split(|c: char| !c.is_ascii_digit());
    match (
        numbers.next().map(str::parse),
        numbers.next().map_or(Ok(0), str::parse),
    ) {
        (Some(Ok(major)), Ok(minor)) => Ok(Some([major, minor])),
        _ => Err(format!(
            "engine_version is {version:?}, and must be such as 0.19.0"
        )),
    }
}

/// Reads text such as `o_proj=8,lmhead=16`, or that of a JSON object.
fn parse_degrees(text: &str) -> Result<ModuleDegrees, String> {
    let spaced = text.replace(['=', ':', '{', '}'], " ");
    let items = Vec::from_iter(split_items(&spaced));
    let mut degrees = serde_json::Map::new();
    for pair in items.chunks(2) {
        let &[module, degree] = pair else {
            return Err("each module needs a degree, as in lmhead=16".into());
        };
        let degree = if degree == "null" {
            Value::Null
        } else {
            degree.into()
        };
        if degrees.insert(module.replace('-', "_"), degree).is_some() {
            return Err(format!("{module} is given twice"));
        }
    }
    read(&degrees.into()).map_err(|error| error.to_string())
}

fn read_degrees<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<ModuleDegrees>, D::Error> {
    let value = Value::deserialize(deserializer)?;
    let text = value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned);
    parse_degrees(&text)
        .map(Some)
        .map_err(serde::de::Error::custom)
}
