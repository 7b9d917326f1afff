//! Each framework's refusals.

use shardwright_cost_model::{
    ContextExchange, Framework, Job, Layout, Offload, PipelineSchedule, Profile, Zero,
};

use crate::layout;
use crate::models::{deepseek_v3, llama_70b, on_h100};

#[test]
fn rejections_say_why() {
    use Framework::{ComposerFsdp, Generic, MegatronCore, MegatronLm, Nanotron, Torchtitan};
    type Change = fn(&mut Layout);
    let (dense, sparse) = (llama_70b(), deepseek_v3());
    let cases: [(_, _, Change, &str); 25] = [
        (
            dense,
            Generic,
            |l| (l.pp, l.vpp) = (96, 2),
            "at most 80 chunks",
        ),
        (dense, Generic, |l| (l.tp, l.pp, l.vpp) = (16, 3, 2), ""),
        (dense, Generic, |l| l.pp = 96, "at most 80 chunks"),
        (
            dense,
            Generic,
            |l| (l.pp, l.vpp) = (12, 7),
            "at most 82 chunks",
        ),
        (
            dense,
            Generic,
            |l| (l.pp, l.vpp, l.micro_batch) = (4, 2, 8),
            "2 micro-batches of an interleaved",
        ),
        (
            dense,
            Generic,
            |l| l.vpp = 2,
            "interleaving without a pipeline",
        ),
        (dense, Generic, |l| l.cp = 3, "2 × cp is 6"),
        (
            dense,
            Generic,
            |l| (l.tp, l.cp, l.cp_exchange) = (4, 4, ContextExchange::Ulysses),
            "2 KV heads of a tp rank",
        ),
        (
            dense,
            Generic,
            |l| (l.cp, l.cp_exchange) = (16, ContextExchange::Hybrid),
            "",
        ),
        (
            dense,
            Generic,
            |l| (l.cp, l.cp_exchange) = (4, ContextExchange::Hybrid),
            "only one of its two parts",
        ),
        (
            dense,
            Generic,
            |l| l.shard_group = Some(5),
            "the 192 replicas",
        ),
        (dense, Generic, |l| (l.pp, l.zero) = (2, Zero::Weights), ""),
        (
            dense,
            MegatronCore,
            |l| (l.pp, l.zero) = (2, Zero::Weights),
            "FSDP under a pipeline",
        ),
        (
            dense,
            MegatronCore,
            |l| (l.pp, l.schedule) = (2, PipelineSchedule::GPipe),
            "GPipe",
        ),
        (
            dense,
            MegatronCore,
            |l| l.offload = Offload::Optimizer,
            "without ZeRO-1",
        ),
        (dense, MegatronLm, |l| l.pp = 3, "uneven pipeline stages"),
        (
            dense,
            Torchtitan,
            |l| l.zero = Zero::Optimizer,
            "any ZeRO stage but 3",
        ),
        (
            dense,
            Torchtitan,
            |l| (l.tp, l.zero) = (16, Zero::Weights),
            "above the number of KV heads",
        ),
        (
            dense,
            Nanotron,
            |l| (l.pp, l.vpp) = (2, 2),
            "an interleaved pipeline",
        ),
        (dense, ComposerFsdp, |l| l.tp = 2, "tp, pp or cp"),
        (sparse, Generic, |l| l.ep = 3, "the 256 experts"),
        (
            sparse,
            Generic,
            |l| (l.ep, l.etp) = (64, Some(2)),
            "ep × etp is 128",
        ),
        (
            sparse,
            Generic,
            |l| l.etp = Some(3),
            "2048 rows of an expert",
        ),
        (
            sparse,
            Generic,
            |l| (l.tp, l.sequence_parallel) = (2, false),
            "without sequence parallelism",
        ),
        (
            sparse,
            Torchtitan,
            |l| (l.tp, l.ep, l.etp, l.zero) = (4, 2, Some(1), Zero::Weights),
            "an ep below tp",
        ),
    ];
    for (model, framework, change, reason) in cases {
        let planner =
            on_h100(model, Job::bf16(192, 4096, 768)).with_profile(&Profile::of(framework));
        let said = planner
            .check(&layout(change))
            .err()
            .map(|rejection| rejection.to_string())
            .unwrap_or_default();
        assert!(
            said.contains(reason) && said.is_empty() == reason.is_empty(),
            "{}: {said:?}",
            layout(change)
        );
    }
}

#[test]
fn a_pipeline_longer_than_the_model_is_estimated_but_does_not_fit() {
    let estimate = on_h100(llama_70b(), Job::bf16(768, 1024, 8))
        .estimate(&layout(|l| (l.tp, l.pp) = (8, 96)))
        .unwrap();
    assert!(estimate.headroom_gib() > 0.0 && !estimate.fits());
}
