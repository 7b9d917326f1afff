//! The command that makes an engine run one worker of a deployment.

mod files;
mod sglang;
mod vllm;

use alloc::string::String;
use alloc::vec::Vec;

use super::estimate::Priced;
use super::{Deployment, Engine, Role, ServingPlanner, ServingRejection, WeightType};
use crate::launch::flags::Flag;

/// Words that stand for what only the user knows.
const MODEL: &str = "MODEL";
const DRAFT_MODEL: &str = "DRAFT_MODEL";
const FIRST_HOST: &str = "FIRST_HOST";

/// How to start one worker. `MODEL`, `DRAFT_MODEL` and `FIRST_HOST` stand for the paths of the checkpoints and for
/// the address of the worker's first host.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkerLaunch {
    /// The release whose flags are written.
    pub release: &'static str,
    /// The program, and the words that name the model.
    pub command: Vec<&'static str>,
    /// The flags for every host, each with its values.
    pub flags: Vec<Vec<String>>,
    /// For a worker on several hosts, the further flags of each.
    pub host_flags: Vec<Vec<Vec<String>>>,
    /// The environment variables that the flags need, with their values.
    pub environment: Vec<(&'static str, &'static str)>,
    /// The name and the text of a file that the command reads.
    pub file: Option<(&'static str, String)>,
}

impl WorkerLaunch {
    /// The arguments that follow the command on one host. The first is 0.
    pub fn arguments(&self, host: usize) -> Vec<String> {
        let own = self.host_flags.get(host).into_iter().flatten();
        self.flags.iter().chain(own).flatten().cloned().collect()
    }
}

impl Priced<'_> {
    /// The hosts of one worker.
    fn hosts(&self) -> u32 {
        self.worker().devices().div_ceil(self.planner.per_host())
    }

    /// The further flags of each host, if there are several.
    fn on_each_host(&self, add: impl Fn(u32, &mut Vec<Flag>)) -> Vec<Vec<Flag>> {
        let hosts = Some(self.hosts()).filter(|&hosts| hosts > 1).unwrap_or(0);
        let of_host = |host| {
            let mut flags = Vec::new();
            add(host, &mut flags);
            flags
        };
        (0..hosts).map(of_host).collect()
    }

    /// Whether the engine must quantise the checkpoint as it loads it. Only fp8 can be had that way.
    fn quantises(&self) -> bool {
        self.deployment.weights == WeightType::Fp8 && !self.planner.served.is_quantised
    }

    /// The name of a 16-bit type of weights.
    fn wide_type(&self) -> Option<&'static str> {
        match self.deployment.weights {
            WeightType::Bf16 => Some("bfloat16"),
            WeightType::Fp16 => Some("float16"),
            _ => None,
        }
    }

    /// Its role, if the deployment has two pools.
    fn separate_role(&self) -> Option<Role> {
        self.deployment.prefill.map(|_| self.role)
    }
}

impl ServingPlanner {
    /// How to start a worker of one pool, or `None` if there is no such pool or the engine's flags are not known.
    /// Give it the deployment of an estimate, whose limits are all stated.
    ///
    /// # Errors
    /// If the engine would not start that worker.
    pub fn launch(
        &self,
        deployment: &Deployment,
        role: Role,
    ) -> Result<Option<WorkerLaunch>, ServingRejection> {
        self.check_ranges(deployment, None)?;
        if deployment.pool(role).is_none() {
            return Ok(None);
        }
        let pool = Priced::new(self, deployment, role, None);
        pool.check(None)?;
        Ok(match deployment.engine {
            Engine::Vllm | Engine::VllmAscend => Some(vllm::launch(&pool)),
            Engine::Sglang => Some(sglang::launch(&pool)),
            Engine::TensorRtLlm => Some(files::tensorrt_llm(&pool)),
            Engine::CannRecipes => Some(files::cann_recipes(&pool)),
            Engine::Atom | Engine::MindIe | Engine::OmniInfer => None,
        })
    }
}
