//! Why a deployment has no meaning, or would not start.

use core::ops::RangeInclusive;

use shardwright_topology::{Maker, error_enum};

use super::estimate::Priced;
use super::{CacheType, Deployment, Engine, Role, ServingPlanner, WeightType, Worker, Workload};
use crate::rejection::divide;
use crate::rules::{check_tp, whole_blocks};
use crate::{Model, Rejection};

/// The most devices of a deployment, and the most of any other count but the requests of a test.
pub(super) const MOST: u32 = 1 << 24;

error_enum! {
    /// What is wrong with a deployment.
    pub enum ServingRejection {
        /// A number is outside its range.
        #[non_exhaustive]
        OutOfRange { what: &'static str, value: f64, min: f64, max: f64 }
            => "{what} is {value}, and must be from {min} to {max}";
        /// It needs more devices than the cluster has.
        #[non_exhaustive]
        TooFewDevices { needed: u32, present: u32 }
            => "the deployment needs {needed} devices, but there are {present}";
        /// A degree does not divide the model or the worker.
        Shape(rejection: Rejection) => "{rejection}";
        /// The engine does not offer this.
        #[non_exhaustive]
        Unsupported { engine: Engine, what: &'static str } => "{engine} does not start {what}";
        /// The requests are longer than the engine's limit.
        #[non_exhaustive]
        TooLong { tokens: u32, max_model_len: u32 }
            => "a request has {tokens} tokens, but max_model_len is {max_model_len}";
        /// A worker's memory does not hold its weights and one request of the longest length.
        #[non_exhaustive]
        Memory { short_gib: f64, max_model_len: u32 }
            => "a device lacks {short_gib:.1} GiB for the weights and one request of {max_model_len} tokens";
    }
}

impl From<Rejection> for ServingRejection {
    fn from(rejection: Rejection) -> Self {
        Self::Shape(rejection)
    }
}

impl ServingRejection {
    pub(super) fn unless_within(
        what: &'static str,
        value: f64,
        range: RangeInclusive<f64>,
    ) -> Result<(), Self> {
        let (min, max) = (*range.start(), *range.end());
        match range.contains(&value) {
            true => Ok(()),
            false => Err(Self::OutOfRange {
                what,
                value,
                min,
                max,
            }),
        }
    }

    pub(super) fn unless_count(
        what: &'static str,
        value: impl Into<Option<u32>>,
    ) -> Result<(), Self> {
        Self::unless_within(what, value.into().unwrap_or(1).into(), 1.0..=MOST.into())
    }
}

impl ServingPlanner {
    pub(super) fn check_ranges(
        &self,
        deployment: &Deployment,
        workload: Option<&Workload>,
    ) -> Result<(), ServingRejection> {
        use ServingRejection as Refuse;
        for (_, pool) in deployment.pools() {
            let Worker { tp, dp, pp, ep, .. } = pool.worker;
            let degrees = [
                ("workers", pool.workers),
                ("tp", tp),
                ("dp", dp),
                ("pp", pp),
                ("ep", ep),
            ];
            for (what, degree) in degrees.into_iter().chain(pool.worker.modules.stated()) {
                Refuse::unless_count(what, degree)?;
            }
            let redundant = pool.worker.redundant_experts.unwrap_or(0);
            Refuse::unless_within("redundant_experts", redundant.into(), 0.0..=16_384.0)?;
        }
        let needed = deployment.devices();
        Refuse::unless_count("the number of devices", needed)?;
        let levels = self.cluster().machine().levels();
        let most = levels.unit_size(levels.count() - 1);
        if let Some(present) = self
            .cluster()
            .devices()
            .or(most)
            .filter(|&present| present < needed)
        {
            return Err(Refuse::TooFewDevices { needed, present });
        }
        let limits = &deployment.limits;
        Refuse::unless_count("max_num_seqs", limits.max_num_seqs)?;
        Refuse::unless_count("max_batched_tokens", limits.max_batched_tokens)?;
        Refuse::unless_within(
            "max_model_len",
            limits.max_model_len.unwrap_or(1).into(),
            1.0..=u32::MAX.into(),
        )?;
        Refuse::unless_within(
            "memory_fraction",
            limits.memory_fraction.unwrap_or(1.0),
            0.01..=1.0,
        )?;
        if let Some(drafts) = deployment.speculation {
            let tokens = f64::from(drafts.draft_tokens);
            Refuse::unless_within("draft_tokens", tokens, 1.0..=64.0)?;
            Refuse::unless_within("acceptance", drafts.acceptance.unwrap_or(0.0), 0.0..=1.0)?;
            Refuse::unless_within(
                "tokens_per_step",
                drafts.tokens_per_step.unwrap_or(1.0),
                1.0..=tokens + 1.0,
            )?;
        }
        if let Some(workload) = workload {
            Refuse::unless_count("input_len", workload.input_len)?;
            Refuse::unless_count("output_len", workload.output_len)?;
            Refuse::unless_count("concurrency", workload.concurrency)?;
            Refuse::unless_within(
                "requests",
                workload.requests.unwrap_or(1).into(),
                1.0..=u32::MAX.into(),
            )?;
            Refuse::unless_within(
                "request_rate",
                workload.request_rate.unwrap_or(1.0),
                1e-6..=1e9,
            )?;
        }
        Ok(())
    }
}

/// The model as its weights are stored: only in fp8 do its blocks of scales bear on the cuts.
pub(super) fn with_blocks(model: &Model, block: Option<[u32; 2]>) -> Model {
    let mut shape = *model.architecture();
    if shape.fp8_block == block {
        return *model;
    }
    shape.fp8_block = block;
    Model::new(shape).unwrap_or(*model)
}

impl Priced<'_> {
    /// Whether the engine would start this pool's workers. Memory is not judged.
    pub(super) fn check(&self, workload: Option<&Workload>) -> Result<(), ServingRejection> {
        let is_fp8 = self.deployment.weights == WeightType::Fp8;
        let block = self.model().architecture().fp8_block.filter(|_| is_fp8);
        self.check_shapes(&with_blocks(self.model(), block))?;
        if let Some(what) = self.lacks_anywhere().or_else(|| self.engine_lacks()) {
            let engine = self.deployment.engine;
            return Err(ServingRejection::Unsupported { engine, what });
        }
        let max_model_len = self.max_model_len;
        match workload.map(Workload::total_len) {
            Some(tokens) if tokens > max_model_len => Err(ServingRejection::TooLong {
                tokens,
                max_model_len,
            }),
            _ => Ok(()),
        }
    }

    pub(super) fn check_memory(&self) -> Result<(), ServingRejection> {
        self.check_spare(0.0)
    }

    pub(super) fn check_memory_with_margin(&self) -> Result<(), ServingRejection> {
        self.check_spare(self.memory_error())
    }

    fn check_spare(&self, margin: f64) -> Result<(), ServingRejection> {
        match self.capacity().spare_bytes - margin {
            0.0.. => Ok(()),
            spare => Err(ServingRejection::Memory {
                short_gib: -spare / f64::from(1 << 30),
                max_model_len: self.max_model_len,
            }),
        }
    }

    pub(super) fn check_shapes(&self, model: &Model) -> Result<(), Rejection> {
        let (shape, worker, cuts) = (model.architecture(), self.worker(), &self.holding.cuts);
        check_tp(model, worker.tp)?;
        crate::Stages::even(shape.layers, worker.pp, 1)?;
        let things = "devices of a stage (tp × dp)";
        for (module, degree) in worker.modules.stated() {
            divide(worker.stage(), things, module, &[degree])?;
        }
        divide(shape.heads, "attention heads", "o_proj", &[cuts.o_proj])?;
        if model.mlp_layers() > 0 {
            divide(shape.mlp_width, "rows of the MLP", "dense", &[cuts.dense])?;
            whole_blocks(model, "the MLP", shape.mlp_width.into(), cuts.dense)?;
        }
        let Some(experts) = shape.experts else {
            return if worker.ep > 1 {
                Err(Rejection::NoExperts)
            } else {
                Ok(())
            };
        };
        let etp = divide(worker.stage(), things, "ep", &[worker.ep])?;
        divide(experts.width, "rows of an expert", "tp × dp / ep", &[etp])?;
        whole_blocks(model, "an expert", experts.width.into(), etp)?;
        divide(
            experts.shared_width,
            "rows of the shared experts",
            "shared",
            &[cuts.shared],
        )?;
        whole_blocks(
            model,
            "the shared experts",
            experts.shared_width.into(),
            cuts.shared,
        )?;
        let redundant = self.deployment.engine.redundant_experts(shape, worker);
        let may_be_uneven =
            self.deployment.engine == Engine::Vllm && redundant == 0 && worker.ep <= experts.routed;
        if !may_be_uneven {
            divide(
                experts.routed + redundant,
                "experts, redundant ones included",
                "ep",
                &[worker.ep],
            )?;
        }
        Ok(())
    }

    fn lacks_anywhere(&self) -> Option<&'static str> {
        let (deployment, maker) = (&self.deployment, self.device().maker());
        let redundant = self.worker().redundant_experts > Some(0);
        let is_float = matches!(
            deployment.weights,
            WeightType::Fp8 | WeightType::Nvfp4 | WeightType::Mxfp4
        );
        let lacks_floats = maker == Maker::Huawei && self.device().peak_fp8().is_none();
        first_of! {
            !deployment.engine.runs_on(maker) => "on this maker's devices",
            lacks_floats && (is_float || deployment.cache == CacheType::Fp8)
                => "fp8 or 4-bit floats on this device; use int8 or w4a8",
            redundant && self.worker().ep == 1 => "redundant experts without ep",
        }
    }

    fn engine_lacks(&self) -> Option<&'static str> {
        let (deployment, worker) = (&self.deployment, self.worker());
        let Worker { tp, dp, pp, ep, .. } = *worker;
        let usual = deployment.engine.cuts(&Worker {
            modules: Default::default(),
            ..*worker
        });
        let cuts = &self.holding.cuts;
        let own = [
            (cuts.o_proj, usual.o_proj),
            (cuts.dense, usual.dense),
            (cuts.embed, usual.embed),
            (cuts.lmhead, usual.lmhead),
        ];
        let mut own = own
            .into_iter()
            .filter(|(degree, usual)| degree != usual)
            .map(|(degree, _)| degree);
        let cuts_shared = cuts.shared != usual.shared;
        let cuts_modules = own.clone().next().is_some();
        let redundant = worker.redundant_experts > Some(0);
        let is_decode_only = deployment.prefill.is_some() && self.role == Role::Decode;
        let has_experts = self.model().architecture().experts.is_some();
        let like_vllm = || {
            first_of! {
                ep != 1 && ep != worker.stage() => "an ep other than 1 or tp × dp",
                self.max_batched_tokens < self.max_num_seqs => "fewer tokens in a step than requests",
            }
        };
        match deployment.engine {
            Engine::Vllm | Engine::Atom => like_vllm().or(first_of! {
                cuts_modules || cuts_shared => "modules with degrees of their own",
            }),
            Engine::VllmAscend => like_vllm().or(first_of! {
                cuts_shared => "shared experts with a degree of their own",
                cuts_modules && (!has_experts || pp > 1)
                    => "modules with degrees of their own in a dense model or a pipeline",
                own.any(|degree| !dp.is_multiple_of(degree)) => "a module's degree that does not divide dp",
                cuts.o_proj != tp && (tp > 1 || !is_decode_only)
                    => "a degree for o_proj, except with tp 1 on a worker that only decodes",
                deployment.prefill.is_some_and(|pool| pool.worker.tp < deployment.decode.worker.tp)
                    => "a prefill tp below decode's",
            }),
            Engine::Sglang => first_of! {
                cuts.o_proj != usual.o_proj || cuts.embed != usual.embed || cuts_shared
                    => "a degree of their own for o_proj, the embedding or the shared experts",
                cuts.dense != 1 && cuts.dense != worker.stage() => "a degree for dense other than 1 or tp × dp",
                cuts.lmhead != tp && cuts.lmhead != worker.stage() => "a degree for lmhead other than tp or tp × dp",
                pp > 1 && deployment.speculation.is_some() => "speculation in a pipeline",
                deployment.cache == CacheType::Int8 => "an int8 cache",
            },
            Engine::TensorRtLlm => first_of! {
                tp > 1 && dp > 1 => "attention with both tp and dp",
                cuts_modules || cuts_shared => "modules with degrees of their own",
                redundant => "redundant experts by any flag that is known here",
            },
            Engine::CannRecipes => first_of! {
                pp > 1 => "a pipeline",
                cuts.o_proj != tp && tp > 1 => "a degree for o_proj unless tp is 1",
                redundant => "redundant experts by any key that is known here",
            },
            Engine::MindIe | Engine::OmniInfer => None,
        }
    }
}
