//! The serving model, against arithmetic done by hand and against its own limits.

use proptest::prelude::*;
use shardwright_cost_model::serving::{
    Bound, CacheType, Deployment, Engine, Load, Pace, Pool, ServingConstant, ServingEstimate,
    ServingPlanner, ServingProfile, ServingRejection, ServingRun, ServingSpace, Speculation,
    Speculator, WeightType, Workload,
};
use shardwright_cost_model::{Architecture, Model};
use shardwright_topology::{Preset, Seconds};

use crate::models::{deepseek_v3, llama_70b};
use crate::{assert_near, changed, seeded};

pub fn planner(model: Architecture, cluster: &str) -> ServingPlanner {
    ServingPlanner::new(
        Model::new(model).unwrap().into(),
        &Preset::named(cluster).unwrap().cluster(),
    )
}

pub fn pool(workers: u32, [tp, dp, pp, ep]: [u32; 4]) -> Pool {
    changed(Pool::default(), |pool| {
        pool.workers = workers;
        (
            pool.worker.tp,
            pool.worker.dp,
            pool.worker.pp,
            pool.worker.ep,
        ) = (tp, dp, pp, ep);
    })
}

pub fn in_fp8(engine: Engine, degrees: [u32; 4]) -> Deployment {
    changed(Deployment::of(engine), |deployment| {
        deployment.weights = WeightType::Fp8;
        deployment.decode = pool(1, degrees);
    })
}

fn pace(planner: &ServingPlanner, deployment: &Deployment, clients: u32) -> Pace {
    let estimate = planner.estimate(deployment, Some(&Workload::closed(2000, 500, clients)));
    estimate.unwrap().pace.unwrap()
}

#[test]
fn a_cache_is_cut_by_its_heads_and_no_further() {
    let bytes_per_token = |model, tp, cache| {
        let deployment = changed(in_fp8(Engine::Vllm, [tp, 1, 1, 1]), |own| own.cache = cache);
        let estimate = planner(model, "b200").estimate(&deployment, None).unwrap();
        estimate.memory.cache.gib() * f64::from(1 << 30) / estimate.capacity.tokens as f64
    };
    let head = 80.0 * 2.0 * 128.0;
    assert_near(
        bytes_per_token(llama_70b(), 2, CacheType::Bf16),
        4.0 * head * 2.0,
        1e-4,
    );
    assert_near(bytes_per_token(llama_70b(), 8, CacheType::Fp8), head, 1e-4);
    assert_near(bytes_per_token(llama_70b(), 16, CacheType::Fp8), head, 1e-4);
    assert_near(
        bytes_per_token(deepseek_v3(), 8, CacheType::Bf16),
        61.0 * 576.0 * 2.0,
        1e-4,
    );
}

#[test]
fn a_worker_holds_weights_and_no_training_state() {
    let deployment = changed(Deployment::of(Engine::Vllm), |own| {
        own.decode = pool(1, [4, 1, 1, 1])
    });
    let estimate = planner(llama_70b(), "h100-sxm")
        .estimate(&deployment, None)
        .unwrap();
    assert_near(
        estimate.memory.weights.gib(),
        70.55e9 * 2.0 / 4.0 / f64::from(1 << 30),
        0.01,
    );
    assert!(estimate.starts());

    let alone = planner(llama_70b(), "h100-sxm")
        .estimate(&Deployment::of(Engine::Vllm), None)
        .unwrap();
    assert!(!alone.fits() && matches!(alone.rejection, Some(ServingRejection::Memory { .. })));
}

#[test]
fn engines_refuse_different_degrees() {
    let starts = |engine, degrees| {
        let estimate = planner(deepseek_v3(), "b200").estimate(&in_fp8(engine, degrees), None);
        estimate.unwrap().starts()
    };
    assert!(starts(Engine::Sglang, [8, 1, 1, 4]) && !starts(Engine::Vllm, [8, 1, 1, 4]));
    assert!(starts(Engine::Vllm, [1, 16, 1, 16]) && !starts(Engine::Vllm, [12, 1, 1, 1]));
}

#[test]
fn clients_trade_latency_for_throughput_until_the_cache_is_full() {
    let (llama, deployment) = (
        planner(llama_70b(), "h100-sxm"),
        in_fp8(Engine::Vllm, [2, 1, 1, 1]),
    );
    let [one, some, crowd] = [1, 32, 900].map(|clients| pace(&llama, &deployment, clients));
    // No step is quicker than reading the weights at the memory's full rate.
    assert!((35e9 / 3.35e12..0.025).contains(&one.tpot.0));
    assert!(some.tpot.0 > one.tpot.0 && some.tokens_per_second > 10.0 * one.tokens_per_second);
    assert_eq!(
        (some.bound, crowd.bound),
        (Bound::Concurrency, Bound::Cache)
    );
    assert!(crowd.running < 900.0 && crowd.steady_ttft.0 > 10.0 * some.steady_ttft.0);
}

#[test]
fn a_prefill_pool_and_accepted_drafts_shorten_the_time_per_token() {
    let (llama, plain) = (
        planner(llama_70b(), "h200"),
        in_fp8(Engine::Vllm, [4, 1, 1, 1]),
    );
    let tpot = |deployment| pace(&llama, &deployment, 32).tpot.0;
    let drafting = |acceptance| {
        let drafts = changed(Speculation::by(Speculator::Eagle3), |drafts| {
            drafts.acceptance = Some(acceptance)
        });
        changed(plain, |own| own.speculation = Some(drafts))
    };
    assert!(tpot(changed(plain, |own| own.prefill = Some(own.decode))) < tpot(plain));
    assert!(tpot(drafting(0.8)) < tpot(plain) && tpot(plain) < tpot(drafting(0.0)));
}

#[test]
fn what_a_search_offers_starts_and_could_take_few_more_clients() {
    let llama = planner(llama_70b(), "h100-sxm");
    let space = changed(ServingSpace::new(24, 2000, 500), |space| {
        (space.max_tpot, space.max_ttft) = (Some(Seconds(0.03)), Some(Seconds(2.0)));
    });
    let mut kinds = [0, 0];
    let visit = |found: &ServingEstimate, bound| {
        let (deployment, workload) = (found.deployment, found.workload.unwrap());
        assert!(found.starts() && !found.is_within_error() && deployment.devices() <= 24);
        assert_eq!(
            llama.estimate(&deployment, Some(&workload)).as_ref(),
            Ok(found)
        );
        for (_, pool) in deployment.pools() {
            let size = pool.worker.devices();
            assert!(
                8 % size == 0 || size % 8 == 0,
                "{deployment} does not tile the hosts"
            );
        }
        if workload.concurrency > 1 {
            assert_eq!(
                space.broken_limit(&found.pace.unwrap()),
                None,
                "{deployment}"
            );
            kinds[usize::from(deployment.prefill.is_some())] += 1;
        }
        if bound == Bound::Tpot {
            let more = changed(workload, |own| own.concurrency += 1 + own.concurrency / 50);
            let open = changed(deployment, |own| own.limits.max_num_seqs = None);
            let pace = llama.estimate(&open, Some(&more)).unwrap().pace.unwrap();
            assert_eq!(space.broken_limit(&pace), Some(Bound::Tpot), "{deployment}");
        }
    };
    llama.for_each_deployment(&space, visit).unwrap();
    assert!(kinds.iter().all(|&count| count > 0), "{kinds:?}");

    let too_few = llama.for_each_deployment(&ServingSpace::new(1, 2000, 500), |_, _| {});
    assert!(matches!(too_few, Err(ServingRejection::Memory { .. })));
}

#[test]
fn a_fit_finds_the_profile_that_made_its_runs() {
    let start = ServingProfile::textbook();
    let truth = start.with(ServingConstant::LayerUs, 120.0).unwrap();
    let llama = planner(llama_70b(), "h200");
    let run = |(tp, clients)| {
        let deployment = in_fp8(Engine::Vllm, [tp, 1, 1, 1]);
        let run = ServingRun::unmeasured(
            llama,
            deployment,
            Some(Workload::closed(2000, 500, clients)),
        );
        changed(run, |run| {
            run.tpot = Some(pace(&llama.with_profile(Some(truth)), &deployment, clients).tpot)
        })
    };
    let runs = [
        (1, 1),
        (1, 16),
        (2, 1),
        (2, 16),
        (4, 1),
        (4, 64),
        (8, 1),
        (8, 4),
        (8, 64),
    ]
    .map(run);
    let fitted = start.calibrate(&runs, &[ServingConstant::LinkLatency]);
    assert_near(fitted.get(ServingConstant::LayerUs), 120.0, 0.15);
    for unmoved in [ServingConstant::LinkLatency, ServingConstant::Acceptance] {
        assert_near(fitted.get(unmoved), start.get(unmoved), 1e-9);
    }
}

/// As in `fitted_form`: a change that moves these sums must refit the built-in profiles.
#[test]
fn the_formulas_are_those_that_the_profiles_were_fitted_to() {
    let planner = planner(deepseek_v3(), "h200").with_profile(Some(ServingProfile::textbook()));
    let mut sums = [0.0; 3];
    for engine in [Engine::Vllm, Engine::Sglang, Engine::TensorRtLlm] {
        for (degrees, prefill) in [
            ([8, 1, 1, 1], None),
            ([1, 16, 1, 16], Some(pool(2, [8, 1, 1, 8]))),
        ] {
            let deployment = changed(in_fp8(engine, degrees), |own| own.prefill = prefill);
            let Pace { tpot, ttft, .. } = pace(&planner, &deployment, 100);
            let cache = planner
                .estimate(&deployment, None)
                .unwrap()
                .memory
                .cache
                .gib();
            sums = [sums[0] + tpot.0, sums[1] + ttft.0, sums[2] + cache];
        }
    }
    let expected = [0.2039739398012002, 3.8291285544714144, 350.1517607187852];
    assert!(
        sums.iter()
            .zip(expected)
            .all(|(sum, expected)| (sum / expected - 1.0).abs() < 1e-9),
        "{sums:?}"
    );
}

fn count() -> impl Strategy<Value = u32> {
    prop_oneof![12 => Just(1), 12 => 1..9u32, 2 => 1..5000u32, 1 => prop::sample::select(&[0, 1 << 24, u32::MAX][..])]
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_numbers_give_an_error_or_finite_times(
        numbers in prop::array::uniform12(count()),
        engine in prop::sample::select(Engine::ALL),
        load in prop::sample::select(Load::ALL),
        [has_experts, has_prefill, drafts] in any::<[bool; 3]>(),
    ) {
        let [workers, tp, dp, pp, ep, input, output, clients, seqs, tokens, module, drafted] = numbers;
        let mut deployment = in_fp8(engine, [tp, dp, pp, ep]);
        deployment.decode.workers = workers;
        deployment.decode.worker.modules.lmhead = Some(module).filter(|&degree| degree != 1);
        deployment.prefill = has_prefill.then(|| pool(pp, [dp, tp, 1, ep]));
        let speculation = changed(Speculation::by(Speculator::Mtp), |own| own.draft_tokens = drafted);
        deployment.speculation = drafts.then_some(speculation);
        (deployment.limits.max_num_seqs, deployment.limits.max_batched_tokens) = (Some(seqs), Some(tokens));
        let workload = changed(Workload::closed(input, output, clients), |own| own.load = load);
        let model = if has_experts { deepseek_v3() } else { llama_70b() };
        if let Ok(estimate) = planner(model, "h200").estimate(&deployment, Some(&workload)) {
            let pace = estimate.pace.unwrap();
            let figures = [pace.tpot.0, pace.ttft.0, pace.steady_ttft.0, pace.tokens_per_second];
            prop_assert!(figures.iter().all(|figure| figure.is_finite() && *figure >= 0.0), "{pace:?}");
        }
    }
}
