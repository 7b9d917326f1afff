//! From a deployment to the ranks of `shardwright-comm-groups`.

#![allow(clippy::result_large_err, reason = "the error holds its names inline")]

use shardwright_comm_groups::{EngineOrder, LayoutError, ServingDegrees, ServingMeshes};

use crate::serving::{Engine, Pool};

impl Pool {
    /// Its ranks, in an engine's order.
    ///
    /// # Errors
    /// If a degree is 0, or its groups do not tile a stage in that engine's way.
    pub fn meshes(&self, engine: Engine) -> Result<ServingMeshes, LayoutError> {
        let cuts = engine.cuts(&self.worker);
        let degrees = ServingDegrees {
            workers: self.workers,
            tp: self.worker.tp,
            dp: self.worker.dp,
            pp: self.worker.pp,
            ep: self.worker.ep,
            o_proj: cuts.o_proj,
            dense: cuts.dense,
            shared: cuts.shared,
            embed: cuts.embed,
            lmhead: cuts.lmhead,
        };
        let order = match engine {
            Engine::Vllm | Engine::Atom | Engine::MindIe | Engine::OmniInfer => EngineOrder::Vllm,
            Engine::VllmAscend => EngineOrder::VllmAscend,
            Engine::Sglang => EngineOrder::Sglang,
            Engine::TensorRtLlm => EngineOrder::TensorRtLlm,
            Engine::CannRecipes => EngineOrder::CannRecipes,
        };
        ServingMeshes::new(degrees, order)
    }
}
