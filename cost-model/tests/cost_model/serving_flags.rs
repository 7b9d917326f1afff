//! Each engine's flags say the same worker in its own words.

use shardwright_cost_model::serving::{Deployment, Engine, Role, WorkerLaunch};

use crate::changed;
use crate::models::deepseek_v3;
use crate::serving::{in_fp8, planner, pool};

fn launch(cluster: &str, deployment: Deployment, role: Role) -> WorkerLaunch {
    let planner = planner(deepseek_v3(), cluster);
    let stated = planner.estimate(&deployment, None).unwrap().deployment;
    planner.launch(&stated, role).unwrap().unwrap()
}

#[track_caller]
fn assert_has(launch: &WorkerLaunch, host: usize, parts: &[&str]) {
    let text =
        launch.arguments(host).join(" ") + " " + launch.file.as_ref().map_or("", |(_, text)| text);
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn only_vllm_means_attention_by_its_tensor_degree() {
    let of = |engine| {
        let deployment = changed(in_fp8(engine, [2, 8, 1, 16]), |own| {
            own.limits.max_num_seqs = Some(10)
        });
        launch("h200", deployment, Role::Decode)
    };
    let vllm = of(Engine::Vllm);
    assert_has(
        &vllm,
        0,
        &[
            "--tensor-parallel-size 2 --data-parallel-size 8",
            "--max-num-seqs 10 ",
        ],
    );
    assert_has(
        &vllm,
        1,
        &[
            "--data-parallel-size-local 4 --data-parallel-start-rank 4",
            "--headless",
        ],
    );
    let sglang = [
        "--tp-size 16 --attn-dp-size 8 --ep-size 16",
        "--max-running-requests 80 ",
        "--node-rank 1",
    ];
    assert_has(&of(Engine::Sglang), 1, &sglang);
}

#[test]
fn each_pool_gets_its_own_role_and_degrees() {
    let mut deployment = in_fp8(Engine::TensorRtLlm, [1, 16, 1, 16]);
    deployment.prefill = Some(pool(2, [8, 1, 1, 8]));
    assert_has(
        &launch("h200", deployment, Role::Prefill),
        0,
        &["--tp_size 8 ", "enable_attention_dp: false"],
    );
    assert_has(
        &launch("h200", deployment, Role::Decode),
        0,
        &["--tp_size 16 ", "enable_attention_dp: true"],
    );
}

#[test]
fn modules_keep_their_degrees_on_ascend() {
    let of = |engine| {
        let mut deployment = in_fp8(engine, [1, 32, 1, 32]);
        deployment.weights = shardwright_cost_model::serving::WeightType::Int8;
        deployment.decode.worker.modules.lmhead = Some(16);
        launch("ascend-a3", deployment, Role::Decode)
    };
    assert_has(
        &of(Engine::VllmAscend),
        0,
        &[
            r#""lmhead_tensor_parallel_size": 16"#,
            "--quantization ascend",
        ],
    );
    assert_has(
        &of(Engine::CannRecipes),
        0,
        &["world_size: 32", "lmhead_tp_size: 16", "moe_tp_size: 1\n"],
    );
}
