//! A rank's share of the pieces.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use shardwright_placement::{
    Block, Cuts, Dtype, Error, ExpertStorage, ModelConfig, Share, byte_runs, model_tensors,
};

fn config(family: &str, changes: Value) -> ModelConfig {
    let mut json = json!({
        "model_type": family, "num_hidden_layers": 1, "hidden_size": 12, "num_attention_heads": 6,
        "num_key_value_heads": 3, "head_dim": 2, "intermediate_size": 24, "vocab_size": 29,
    });
    let keys = json.as_object_mut().unwrap();
    keys.extend(changes.as_object().unwrap().clone());
    ModelConfig::parse(&json.to_string(), "config.json").unwrap()
}

fn share(config: &ModelConfig, cuts: Cuts, rank: u32, ranks: u32) -> Result<Share, Error> {
    Share::new(config, Dtype::U8, cuts, rank, ranks)
}

/// The places in its tensor of the bytes of each piece that any rank has.
fn all_pieces(
    config: &ModelConfig,
    cuts: Cuts,
    ranks: u32,
) -> BTreeMap<(String, Option<u32>), Vec<u64>> {
    let mut pieces = BTreeMap::new();
    for rank in 0..ranks {
        for (tensor, piece, shard) in share(config, cuts, rank, ranks).unwrap().shards() {
            let mut places = vec![u64::MAX; shard.shape().elements() as usize];
            for run in byte_runs(tensor, &shard).unwrap() {
                for byte in 0..run.len {
                    places[(run.target + byte) as usize] = run.source + byte;
                }
            }
            let earlier = pieces.insert((tensor.name().to_owned(), piece), places);
            assert_eq!(
                earlier.is_some(),
                piece.is_none() && rank > 0,
                "{}",
                tensor.name()
            );
        }
    }
    pieces
}

#[test]
fn a_key_value_group_is_never_cut_or_copied() {
    let config = config("llama", json!({}));
    let heads = |rank, ranks| {
        let share = share(&config, Cuts::default(), rank, ranks).unwrap();
        (share.heads(), share.kv_heads())
    };
    assert_eq!([heads(0, 2), heads(1, 2)], [(0..4, 0..2), (4..6, 2..3)]);
    assert_eq!([heads(2, 4), heads(3, 4)], [(4..6, 2..3), (6..6, 3..3)]);
}

#[test]
fn a_piece_of_a_fused_projection_has_its_queries_its_key_and_its_value() {
    let pieces = all_pieces(&config("phi3", json!({})), Cuts::default(), 2);
    let rows = |name: &str, piece| {
        let places = &pieces[&(format!("model.layers.0.{name}.weight"), Some(piece))];
        Vec::from_iter(places.iter().step_by(12).map(|place| place / 12))
    };
    assert_eq!(rows("self_attn.qkv_proj", 1), [4, 5, 6, 7, 14, 15, 20, 21]);
    assert_eq!(rows("mlp.gate_up_proj", 1), [3, 4, 5, 27, 28, 29]);
}

#[test]
fn what_cannot_be_cut_is_refused_with_its_cause() {
    let usual = Cuts::default();
    let llama = config("llama", json!({}));
    let linear = json!({"num_hidden_layers": 4, "num_experts": 2, "num_experts_per_tok": 1});
    for (refused, cause) in [
        (share(&llama, usual, 2, 2), "there is no rank 2 among 2"),
        (
            share(&llama, Cuts { mlp: 0, ..usual }, 0, 2),
            "cannot be 0 slices",
        ),
        (
            share(&config("phi3", json!({})), Cuts { mlp: 5, ..usual }, 0, 2),
            "cannot evenly split",
        ),
        (
            share(&config("qwen3_next", linear), usual, 0, 2),
            "in no key-value group",
        ),
    ] {
        let message = refused.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(26),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn the_pieces_tile_every_tensor_alike_at_every_degree(
        family in prop::sample::select(&["llama", "qwen2", "qwen3", "gemma2", "mixtral"][..]),
        (groups, in_group, width) in (1..5u32, 1..4u32, 1..30u32),
        (mlp, vocabulary, ranks) in (1..10u32, 1..10u32, 2..12u32),
    ) {
        let config = config(family, json!({
            "num_key_value_heads": groups, "num_attention_heads": groups * in_group, "intermediate_size": width,
            "hidden_size": 2 * groups * in_group,
        }));
        let cuts = Cuts { mlp, vocabulary };
        let pieces = all_pieces(&config, cuts, ranks);
        prop_assert_eq!(&pieces, &all_pieces(&config, cuts, 1));
        for tensor in model_tensors(&config, Dtype::U8, ExpertStorage::Separate).unwrap() {
            let own = pieces.iter().filter(|((name, _), _)| name == tensor.name());
            let mut places = Vec::from_iter(own.flat_map(|(_, places)| places).copied());
            places.sort_unstable();
            prop_assert!(places.into_iter().eq(0..tensor.bytes()), "{}", tensor.name());
        }
        for rank in 0..ranks {
            let share = share(&config, cuts, rank, ranks).unwrap();
            for (tensor, piece, shard) in share.shards() {
                let (block, dim) = match tensor.name().rsplit('.').nth(1).unwrap() {
                    "q_proj" => (Block::Attention, 0),
                    "o_proj" => (Block::Attention, 1),
                    "down_proj" | "w2" => (Block::Mlp, 1),
                    "embed_tokens" => (Block::Vocabulary, 0),
                    _ => continue,
                };
                let columns = share.columns(block, piece.unwrap());
                prop_assert!(shard.ranges(dim).eq([columns.clone()]));
                let counted = share.counts(block).range(rank);
                prop_assert!(counted.start <= columns.start && columns.end <= counted.end);
            }
        }
    }
}
