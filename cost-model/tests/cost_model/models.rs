//! Well-known models, for tests and benchmarks.

use shardwright_cost_model::{Architecture, Experts, Job, Latent, Model, Planner, Profile};
use shardwright_topology::Preset;

pub fn llama_70b() -> Architecture {
    let mut model = Architecture::dense(80, 8192, 64, 28_672, 128_256);
    model.kv_heads = 8;
    model
}

pub fn deepseek_v3() -> Architecture {
    let mut model = Architecture::dense(61, 7168, 128, 18_432, 129_280);
    model.head_dim = 128;
    model.latent = Some(Latent {
        q_rank: Some(1536),
        kv_rank: 512,
        rope_dim: 64,
        value_dim: 128,
    });
    let mut experts = Experts::routed(256, 8, 2048);
    experts.shared_width = 2048;
    experts.leading_dense_layers = 3;
    model.experts = Some(experts);
    model
}

pub fn on_h100(model: Architecture, job: Job) -> Planner {
    let cluster = Preset::named("h100-sxm").unwrap().cluster();
    Planner::new(
        &Model::new(model).unwrap(),
        &cluster,
        &job,
        &Profile::default(),
    )
    .unwrap()
}
