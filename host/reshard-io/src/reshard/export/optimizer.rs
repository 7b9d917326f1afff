//! The state dicts that Megatron's optimizers load.

use super::job::MegatronJob;
use crate::Dtype;
use crate::megatron::flat::{self, Buckets, Parameter, is_decayed};
use crate::megatron::names::EMBEDDING;
use crate::megatron::optimizer::is_for_experts;
use crate::optimizer::{MASTER, Optimizer, STEP, step_tensor};
use crate::pickle::{Array, Value};
use crate::torch::type_name;
use crate::view::{self, View};

impl MegatronJob {
    /// Experts have an optimizer of their own if they lie otherwise than the dense layers.
    pub fn optimizers(&self) -> usize {
        1 + usize::from(self.experts > 0 && (self.grid.ep > 1 || self.grid.etp != self.grid.tp))
    }

    fn is_mixed_precision(&self) -> bool {
        self.weights[EMBEDDING].dtype != Dtype::F32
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
    fn groups(&self, optimizer: &Optimizer, number: usize) -> Vec<Value> {
        let all = optimizer.groups.iter().cloned();
        let (routed, dense): (Vec<_>, Vec<_>) = all.partition(is_for_experts);
        let mut groups = if number == 1 { routed } else { dense.clone() };
        if groups.is_empty()
            && let Some(mut group) = dense.into_iter().find(is_decayed)
        {
            group.set("is_expert_parallel", true);
            groups.push(group);
        }
        // Fused optimizers count their steps in the groups, and so does the distributed one's file.
        let counts_steps = optimizer.is_distributed || self.dialect.transformer_engine;
        for group in &mut groups {
            if counts_steps && group.get(STEP).is_none() {
                group.set(STEP, self.steps as u64);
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
            if !optimizer.is_distributed && !self.dialect.transformer_engine {
                let step = step_tensor(self.steps).into();
                inner.set("state", Value::dict([("common_step", step)]));
            }
            let mut saved = self.wrapped(optimizer, inner);
            if optimizer.is_distributed {
                saved.set("param_state_sharding_type", "fully_reshardable");
            }
            saved
        };
        if self.optimizers() == 1 {
            one(0)
        } else {
            Value::dict([(0u64, one(0)), (1, one(1))])
        }
    }

    fn chain(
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
            let step = (!self.dialect.transformer_engine).then(|| step_tensor(self.steps));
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

    /// The distributed optimizer's own file. `is_first` says, for each optimizer, whether the rank
    /// is the first of those that share its buffers.
    pub fn flat_buffers(
        &self,
        optimizer: &Optimizer,
        chunks: &[Vec<Parameter>],
        stage: u32,
        is_first: [bool; 2],
    ) -> Result<Value, String> {
        let buckets = Buckets::of(&self.args, stage, self.grid.pp);
        let global =
            |dtype| type_name(dtype).map_or(Value::None, |name| Value::global("torch", name));
        self.chain(|number, wanted| {
            if !is_first[number] {
                return Ok(Value::None);
            }
            let mut saved = vec![(Value::from("buckets_coalesced"), true.into())];
            for (index, buffer) in (0u64..).zip(flat::buffers(chunks, wanted)) {
                let ((starts, len), dtype) = (buckets.joined(&buffer), buffer[0].dtype);
                let mut vectors = Value::dict([("numel_unpadded", len.into())]);
                for (state, views) in &optimizer.states {
                    let (mut parts, mut end) = (Vec::new(), 0);
                    for (parameter, &start) in buffer.iter().zip(&starts) {
                        parts.push(View::constant(Dtype::F32, view::shape(&[start - end])?, 0));
                        parts.append(&mut parameter.slot.take(views)?.parts);
                        end = start + parameter.shape.elements();
                    }
                    let vector = Array {
                        dtype: Dtype::F32,
                        shape: view::shape(&[len])?,
                        parts,
                        is_complex: false,
                        sharing: Default::default(),
                    };
                    vectors.set(self.state_name(optimizer, state).unwrap_or(state), vector);
                }
                let sums_in_f32 = self.args.is_set("accumulate_allreduce_grads_in_fp32")
                    || (dtype == Dtype::Bf16 && !self.args.is_set("grad_reduce_in_bf16"));
                let gradients = if sums_in_f32 { Dtype::F32 } else { dtype };
                let types = Value::tuple([dtype, gradients].map(global));
                saved.push((index.into(), Value::dict([(types, vectors)])));
            }
            Ok(Value::dict(saved))
        })
    }
}
