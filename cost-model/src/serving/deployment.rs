//! What is served, how it is split, and what is asked of it.

use core::fmt;

use super::{CacheType, Engine, Load, Speculator, WeightType};
use crate::Model;

/// A model, with what its checkpoint holds beside the language model's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ServedModel {
    /// The language model.
    pub model: Model,
    /// Whether a vision tower is loaded with it.
    pub has_vision_tower: bool,
    /// Whether the checkpoint is quantised already.
    pub is_quantised: bool,
}

impl From<Model> for ServedModel {
    fn from(model: Model) -> Self {
        Self {
            model,
            has_vision_tower: false,
            is_quantised: false,
        }
    }
}

/// How many ways some modules are cut, where that is not left to the engine. A degree above `tp` cuts
/// across attention's replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct ModuleDegrees {
    /// The projection after attention.
    pub o_proj: Option<u32>,
    /// The MLP of a dense layer.
    pub dense: Option<u32>,
    /// The shared experts.
    pub shared: Option<u32>,
    /// The embedding.
    pub embed: Option<u32>,
    /// The projection to the vocabulary.
    pub lmhead: Option<u32>,
}

impl ModuleDegrees {
    /// The degrees that are stated, each with its field's name.
    pub fn stated(&self) -> impl Iterator<Item = (&'static str, u32)> + Clone + use<> {
        let all = [
            ("o_proj", self.o_proj),
            ("dense", self.dense),
            ("shared", self.shared),
            ("embed", self.embed),
            ("lmhead", self.lmhead),
        ];
        all.into_iter()
            .filter_map(|(name, degree)| Some((name, degree?)))
    }
}

/// One copy of the model, on `tp × dp × pp` devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Worker {
    /// Attention's tensor degree.
    pub tp: u32,
    /// Attention's replicas, which share the experts and split the requests.
    pub dp: u32,
    /// Pipeline stages.
    pub pp: u32,
    /// The expert degree. Each expert is cut `tp × dp / ep` ways.
    pub ep: u32,
    /// The degrees of other modules.
    pub modules: ModuleDegrees,
    /// Further copies of routed experts in each layer. `None` is as few as the engine needs.
    pub redundant_experts: Option<u32>,
}

impl Default for Worker {
    fn default() -> Self {
        Self {
            tp: 1,
            dp: 1,
            pp: 1,
            ep: 1,
            modules: ModuleDegrees::default(),
            redundant_experts: None,
        }
    }
}

impl Worker {
    /// The devices of one stage.
    pub fn stage(&self) -> u32 {
        self.tp.saturating_mul(self.dp)
    }

    /// All its devices.
    pub fn devices(&self) -> u32 {
        self.stage().saturating_mul(self.pp)
    }
}

/// Such as `tp 2, dp 8, ep 16`, leaving out degrees of 1.
impl fmt::Display for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tp {}", self.tp)?;
        let degrees = [("dp", self.dp), ("pp", self.pp), ("ep", self.ep)];
        let shown = degrees.into_iter().filter(|&(_, degree)| degree > 1);
        for (name, degree) in shown.chain(self.modules.stated()) {
            write!(f, ", {name} {degree}")?;
        }
        match self.redundant_experts {
            Some(count @ 1..) => write!(f, ", {count} redundant experts"),
            _ => Ok(()),
        }
    }
}

/// Equal workers behind one router.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pool {
    /// How many there are.
    pub workers: u32,
    /// The shape of each.
    pub worker: Worker,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            workers: 1,
            worker: Worker::default(),
        }
    }
}

impl Pool {
    /// All its devices.
    pub fn devices(&self) -> u32 {
        self.worker.devices().saturating_mul(self.workers)
    }
}

/// Such as `4 × (tp 2)`.
impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × ({})", self.workers, self.worker)
    }
}

named_enum! {
    /// One of a deployment's two pools.
    Role {
        /// The workers that only read prompts.
        Prefill = "prefill",
        /// The workers that generate. Without a prefill pool, they read the prompts too.
        Decode = "decode",
    }
}

/// Drafting tokens, and verifying them in one step.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Speculation {
    /// What drafts them.
    pub method: Speculator,
    /// How many are drafted in a step.
    pub draft_tokens: u32,
    /// The chance that a drafted token is accepted, if its forerunners were. `None` is the profile's.
    pub acceptance: Option<f64>,
    /// The tokens that a step is known to gain, which overrides that chance.
    pub tokens_per_step: Option<f64>,
}

impl Speculation {
    /// Drafts three tokens a step.
    pub fn by(method: Speculator) -> Self {
        Self {
            method,
            draft_tokens: 3,
            acceptance: None,
            tokens_per_step: None,
        }
    }
}

/// The engine's limits for each attention rank of a decode worker. `None` is the engine's default.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// Requests that run at once.
    pub max_num_seqs: Option<u32>,
    /// Tokens in a step.
    pub max_batched_tokens: Option<u32>,
    /// Tokens in a request. `None` is the longest of the workload, or 4,096 without one.
    pub max_model_len: Option<u32>,
    /// The engine's own memory flag, which means something else in each.
    pub memory_fraction: Option<f64>,
}

/// How a model is served.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Deployment {
    /// The software.
    pub engine: Engine,
    /// Its major and minor version. `None` is the current one.
    pub release: Option<[u32; 2]>,
    /// The type of the weights.
    pub weights: WeightType,
    /// The type of the cache.
    pub cache: CacheType,
    /// The workers that generate.
    pub decode: Pool,
    /// Separate workers for the prompts.
    pub prefill: Option<Pool>,
    /// Speculative decoding.
    pub speculation: Option<Speculation>,
    /// The engine's limits.
    pub limits: Limits,
    /// Whether the router is forced to be even, as in some benchmarks.
    pub forced_balance: bool,
}

impl Deployment {
    /// One device, in bf16. Set the fields that differ.
    pub fn of(engine: Engine) -> Self {
        Self {
            engine,
            release: None,
            weights: WeightType::Bf16,
            cache: CacheType::Bf16,
            decode: Pool::default(),
            prefill: None,
            speculation: None,
            limits: Limits::default(),
            forced_balance: false,
        }
    }

    /// The devices of both pools.
    pub fn devices(&self) -> u32 {
        let prefill = self.prefill.map_or(0, |pool| pool.devices());
        self.decode.devices().saturating_add(prefill)
    }

    /// A pool, if it has that one.
    pub fn pool(&self, role: Role) -> Option<Pool> {
        match role {
            Role::Prefill => self.prefill,
            Role::Decode => Some(self.decode),
        }
    }

    /// The pools that it has, prefill first.
    pub fn pools(&self) -> impl Iterator<Item = (Role, Pool)> + Clone + use<> {
        let pools = [Role::Prefill, Role::Decode].map(|role| Some((role, self.pool(role)?)));
        pools.into_iter().flatten()
    }

    pub(super) fn draft_tokens(&self) -> u32 {
        self.speculation.map_or(0, |drafts| drafts.draft_tokens)
    }

    pub(super) fn is_before(&self, release: [u32; 2]) -> bool {
        self.release.is_some_and(|own| own < release)
    }
}

/// Such as `sglang, prefill 2 × (tp 4), decode 1 × (tp 1, dp 16, ep 16)`.
impl fmt::Display for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.prefill {
            Some(prefill) => write!(
                f,
                "{}, prefill {prefill}, decode {}",
                self.engine, self.decode
            ),
            None => write!(f, "{}, {}", self.engine, self.decode),
        }
    }
}

/// The requests that a deployment gets.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// How they arrive.
    pub load: Load,
    /// The mean tokens of a prompt.
    pub input_len: u32,
    /// The mean tokens of an answer.
    pub output_len: u32,
    /// Requests at once, over all workers.
    pub concurrency: u32,
    /// Whether lengths are spread from 80% to 100% of a nominal one. Requests that are all alike move in waves.
    pub lengths_vary: bool,
    /// The requests of the whole test. The more there are, the less its opening rush counts. `None` is as
    /// many as benchmarks usually send.
    pub requests: Option<u32>,
    /// The most requests that arrive in a second.
    pub request_rate: Option<f64>,
}

impl Workload {
    /// So many clients, with requests that are all alike.
    pub fn closed(input_len: u32, output_len: u32, concurrency: u32) -> Self {
        Self {
            load: Load::Closed,
            input_len,
            output_len,
            concurrency,
            lengths_vary: false,
            requests: None,
            request_rate: None,
        }
    }

    /// The tokens of a mean request at its end.
    pub(super) fn total_len(&self) -> u32 {
        self.input_len.saturating_add(self.output_len)
    }

    /// The tokens of the longest.
    pub(super) fn longest(&self) -> u32 {
        let spread = if self.lengths_vary {
            self.total_len() / 9
        } else {
            0
        };
        self.total_len().saturating_add(spread)
    }
}
