//! MLPs, dense or as experts.

use crate::module::{Module, column, copied, experts, group, row};
use crate::sizes::*;

pub const GATE: Module = column("gate_proj", &[WIDTH, HIDDEN])
    .bias(MLP_BIAS)
    .megatron("linear_fc1");
pub const UP: Module = GATE.named("up_proj");
pub const DOWN: Module = row("down_proj", &[HIDDEN, WIDTH])
    .bias(MLP_BIAS)
    .megatron("linear_fc2");

pub const GATED: &[Module] = &[GATE, UP, DOWN];
pub const FUSED: &[Module] = &[
    GATE.named("gate_up_proj")
        .shaped(&[|at| 2 * at.width, HIDDEN])
        .parts(2),
    DOWN,
];

const EXPERT_GATE: Module = GATE.bias(NEVER).live("gate_up_proj");
const EXPERT_DOWN: Module = DOWN.bias(NEVER).live("down_proj");
/// An expert under the names of Meta's first code.
pub const NUMBERED: &[Module] = &[
    EXPERT_GATE.named("w1"),
    EXPERT_GATE.named("w3"),
    EXPERT_DOWN.named("w2"),
];

/// The MLP of the layers that have no experts.
pub const fn dense(name: &'static str, modules: &'static [Module]) -> Module {
    group(name, modules).width(MLP).when(DENSE).megatron("mlp")
}

/// What the other layers have in its place.
pub const fn sparse(name: &'static str, modules: &'static [Module]) -> Module {
    group(name, modules).when(SPARSE).megatron("mlp")
}

pub const fn shared(name: &'static str, modules: &'static [Module]) -> Module {
    group(name, modules)
        .width(SHARED)
        .megatron("shared_experts")
}

pub const DENSE_MLP: Module = dense("mlp", GATED);
pub const ROUTER: Module = copied("gate", &[EXPERTS, HIDDEN]).megatron("router");
/// It steers the choice of experts, and is not trained.
pub const ROUTER_BIAS: Module = copied("gate.e_score_correction_bias", &[EXPERTS])
    .buffer()
    .megatron("router.expert_bias");
pub const ROUTED: Module = experts(&[EXPERT_GATE, EXPERT_GATE.named("up_proj"), EXPERT_DOWN]);
pub const MIXTRAL_MIXTURE: Module =
    sparse("block_sparse_moe", &[ROUTER, experts(NUMBERED)]).live("mlp");
#[rustfmt::skip]
pub const DEEPSEEK_MIXTURE: Module = sparse("mlp", &[
    ROUTED, ROUTER.keeps_type(), ROUTER_BIAS.keeps_type(), shared("shared_experts", GATED),
]);

/// Experts that are stacked in files too, as `[experts, out, in]`.
pub const STACKED_GATE_UP: Module = column(
    "experts.gate_up_proj",
    &[EXPERTS, |at| 2 * EXPERT(at), HIDDEN],
)
.parts(2)
.stacked();
pub const STACKED_DOWN: Module = row("experts.down_proj", &[EXPERTS, HIDDEN, EXPERT]).stacked();
/// The same as `[experts, in, out]`.
pub const TRANSPOSED_GATE_UP: Module = STACKED_GATE_UP
    .shaped(&[EXPERTS, HIDDEN, |at| 2 * EXPERT(at)])
    .dim(2);
pub const TRANSPOSED_DOWN: Module = STACKED_DOWN.shaped(&[EXPERTS, EXPERT, HIDDEN]).dim(1);
