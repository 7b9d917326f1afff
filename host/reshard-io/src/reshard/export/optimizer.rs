//! The state dicts that Megatron's optimizers load.

use shardwright_cost_model::JobOptimizer;

use super::job::MegatronJob;
use crate::megatron::flat::{Parameter, is_decayed};
use crate::megatron::optimizer::is_for_experts;
use crate::optimizer::{MASTER, Optimizer, STEP, step_tensor};
use crate::pickle::Value;

/// Only the fused Adams have this key in their groups, and they need it.
const BIAS_CORRECTION: &str = "bias_correction";

impl MegatronJob {
    /// Experts have an optimizer of their own if they lie otherwise than the dense layers.
    pub fn optimizers(&self) -> usize {
        1 + usize::from(self.experts > 0 && (self.grid.ep > 1 || self.grid.etp != self.grid.tp))
    }

    fn is_mixed_precision(&self) -> bool {
        self.setup.precision.is_some()
    }

    /// Whether each parameter has a step of its own, as in PyTorch's Adam. A fused one would take it for a moment.
    fn counts_steps_by_parameter(&self, optimizer: &Optimizer) -> bool {
        let was_fused = optimizer
            .groups
            .iter()
            .any(|group| group.get("maximize").is_none());
        !(optimizer.is_distributed
            || self.dialect.transformer_engine
            || (was_fused && self.is_own_release))
    }

    /// The form of the distributed optimizer's state in `torch_dist`.
    pub fn sharding_type(&self) -> &'static str {
        match self.setup.optimizer {
            JobOptimizer::LowHalves => "dp_reshardable",
            _ => "fully_reshardable",
        }
    }

    /// The name that a state has in the files, or `None` for f32 weights that are the model's own.
    pub fn state_name<'a>(&self, optimizer: &Optimizer, state: &'a str) -> Option<&'a str> {
        match state {
            MASTER if optimizer.is_distributed => Some("param"),
            MASTER => self.is_mixed_precision().then_some("fp32_param"),
            other => Some(other),
        }
    }

    /// The groups of the optimizer with this number, without their members.
    pub fn groups(&self, optimizer: &Optimizer, number: usize) -> Vec<Value> {
        let all = optimizer.groups.iter().cloned();
        let (routed, dense): (Vec<_>, Vec<_>) = all.partition(is_for_experts);
        let mut groups = if number == 1 { routed } else { dense.clone() };
        if groups.is_empty()
            && let Some(mut group) = dense.into_iter().find(is_decayed)
        {
            group.set("is_expert_parallel", true);
            groups.push(group);
        }
        // Megatron takes a fused Adam whenever one is installed, whatever its layers. That counts steps in the groups.
        for group in &mut groups {
            group.set(STEP, self.steps as u64);
            if group.get(BIAS_CORRECTION).is_none() {
                group.set(BIAS_CORRECTION, true);
            }
        }
        groups
    }

    /// Puts PyTorch's state dict into that of Megatron's wrapper, if there is one.
    fn wrapped(&self, optimizer: &Optimizer, inner: Value) -> Value {
        if !optimizer.is_distributed && !self.is_mixed_precision() {
            return inner;
        }
        let scaler =
            Some(("grad_scaler", optimizer.scaler.clone())).filter(|(_, scaler)| !scaler.is_none());
        Value::dict([("optimizer", inner)].into_iter().chain(scaler))
    }

    /// What `torch_dist` has beside the optimizer's tensors.
    pub fn common_optimizer(&self, optimizer: &Optimizer) -> Value {
        let one = |number| {
            let mut inner =
                Value::dict([("param_groups", Value::list(self.groups(optimizer, number)))]);
            if self.counts_steps_by_parameter(optimizer) {
                let step = step_tensor(self.steps).into();
                inner.set("state", Value::dict([("common_step", step)]));
            }
            let mut saved = match self.setup.optimizer {
                // Each rank has its groups in an entry.
                JobOptimizer::LowHalves => Value::empty_dict(),
                _ => self.wrapped(optimizer, inner),
            };
            if optimizer.is_distributed {
                saved.set("param_state_sharding_type", self.sharding_type());
            }
            saved
        };
        if self.optimizers() == 1 {
            one(0)
        } else {
            Value::dict([(0u64, one(0)), (1, one(1))])
        }
    }

    pub fn chain(
        &self,
        one: impl Fn(usize, &dyn Fn(&Parameter) -> bool) -> Result<Value, String>,
    ) -> Result<Value, String> {
        if self.optimizers() == 1 {
            return one(0, &|_| true);
        }
        Ok(Value::list([
            one(0, &|parameter| !parameter.slot.is_expert)?,
            one(1, &|parameter| parameter.slot.is_expert)?,
        ]))
    }

    /// What a rank's file of the legacy form has under `optimizer`.
    pub fn rank_optimizer(
        &self,
        optimizer: &Optimizer,
        chunks: &[Vec<Parameter>],
    ) -> Result<Value, String> {
        self.chain(|number, wanted| {
            let mut groups = self.groups(optimizer, number);
            if optimizer.is_distributed {
                let inner = Value::dict([("param_groups", Value::list(groups))]);
                return Ok(self.wrapped(optimizer, inner));
            }
            if groups.iter().filter(|group| is_decayed(group)).count() > 1 {
                let problem = "the optimizer has groups besides Megatron's usual ones";
                return Err(format!("{problem}, whose members are not known"));
            }
            let step = self
                .counts_steps_by_parameter(optimizer)
                .then(|| step_tensor(self.steps));
            let (mut states, mut masters) = (Vec::new(), Vec::new());
            for group in &mut groups {
                let first = states.len() as u64;
                let mut own_masters = Vec::new();
                let belongs = |one: &&Parameter| wanted(one) && one.is_in(group);
                for parameter in chunks.iter().flatten().filter(belongs) {
                    let mut state = Value::dict(step.clone().map(|step| (STEP, step.into())));
                    for (name, views) in &optimizer.states {
                        match (name.as_str(), parameter.slot.take(views)?) {
                            (MASTER, array) => own_masters.push(array.into()),
                            (name, array) => state.set(name, array),
                        }
                    }
                    states.push((states.len() as u64, state));
                }
                let members = (first..states.len() as u64).map(Value::from);
                group.set("params", Value::list(members));
                masters.push(Value::list(own_masters));
            }
            let mut inner = Value::dict([("state", Value::dict(states))]);
            inner.set("param_groups", Value::list(groups));
            let mut saved = self.wrapped(optimizer, inner);
            if self.is_mixed_precision() {
                saved.set("fp32_from_fp16_params", Value::list(masters));
            }
            Ok(saved)
        })
    }
}
