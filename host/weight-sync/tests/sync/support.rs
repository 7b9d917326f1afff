//! A strict all-to-all, and tensors whose every element says where it belongs.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism};
use shardwright_placement::ModelConfig;
use shardwright_placement::math::Shard;
use shardwright_placement::{Dtype, Placements, Sharding, TensorInfo};
use shardwright_weight_sync::{AllToAll, TransportError};

/// Fails, as a real library hangs or does, if two ranks' counts differ or one never calls.
pub struct Channels {
    rank: u32,
    to: Vec<Sender<Vec<u8>>>,
    from: Vec<Receiver<Vec<u8>>>,
    /// The bytes sent and received in each call.
    pub calls: Vec<[usize; 2]>,
    /// Flips a bit of what arrives in the call with this number.
    pub damaged_call: Option<usize>,
}

impl AllToAll for Channels {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn ranks(&self) -> u32 {
        self.to.len() as u32
    }

    fn all_to_all(
        &mut self,
        mut input: &[u8],
        send_counts: &[usize],
        output: &mut [u8],
        receive_counts: &[usize],
    ) -> Result<(), TransportError> {
        assert_eq!(
            [send_counts.len(), receive_counts.len()],
            [self.to.len(); 2]
        );
        let sent = input.len();
        for (peer, &count) in self.to.iter().zip(send_counts) {
            peer.send(input.split_off(..count).unwrap().to_vec())?;
        }
        let mut rest = &mut *output;
        for (peer, &count) in self.from.iter().zip(receive_counts) {
            let message = peer.recv_timeout(Duration::from_secs(60))?;
            rest.split_off_mut(..count)
                .unwrap()
                .copy_from_slice(&message);
        }
        assert!(input.is_empty() && rest.is_empty());
        if self.damaged_call == Some(self.calls.len()) {
            output[0] ^= 1;
        }
        self.calls.push([sent, output.len()]);
        Ok(())
    }
}

pub fn on_threads<W: Send, T: Send>(worlds: Vec<W>, body: impl Fn(W) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads = Vec::from_iter(worlds.into_iter().map(|world| scope.spawn(|| body(world))));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

pub fn on_ranks<T: Send>(ranks: u32, body: impl Fn(Channels) -> T + Sync) -> Vec<T> {
    let mut all = Vec::from_iter((0..ranks).map(|rank| Channels {
        rank,
        to: Vec::new(),
        from: Vec::new(),
        calls: Vec::new(),
        damaged_call: None,
    }));
    for from in 0..all.len() {
        for to in 0..all.len() {
            let (sender, receiver) = channel();
            all[from].to.push(sender);
            all[to].from.push(receiver);
        }
    }
    on_threads(all, body)
}

/// Two layers with four experts each, and a tied vocabulary that needs padding.
pub fn config() -> ModelConfig {
    let text = r#"{"model_type": "qwen2_moe", "num_hidden_layers": 2, "hidden_size": 10, "vocab_size": 37,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 3, "num_experts": 4,
        "tie_word_embeddings": true,
        "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12}"#;
    ModelConfig::parse(text, "config.json").unwrap()
}

pub fn sharding(ranks: u32, [tp, pp, ep, etp]: [u32; 4], fsdp: bool) -> Sharding {
    let etp = Some(etp);
    let degrees = Parallelism {
        tp,
        cp: 1,
        pp,
        ep,
        etp,
    };
    let mut sharding = Sharding::new(Meshes::new(ranks, degrees, AxisOrder::default()).unwrap());
    sharding.fsdp = fsdp;
    sharding
}

pub fn placed(ranks: u32, degrees: [u32; 4], fsdp: bool) -> Placements {
    Placements::new(&config(), Dtype::U32, &sharding(ranks, degrees, fsdp)).unwrap()
}

/// What padding holds before and after a sync.
pub const UNTOUCHED: u8 = 0xee;

pub fn blank(arrays: &[TensorInfo]) -> Vec<Vec<u8>> {
    arrays
        .iter()
        .map(|array| vec![UNTOUCHED; array.bytes() as usize])
        .collect()
}

/// A shard at some training step, found element by element from the ranges of its dimensions.
fn labelled(name: &str, shard: &Shard<'_>, step: u32) -> Vec<u8> {
    let mut indices = vec![Some(0)];
    for (dim, (&whole, &held)) in shard
        .layout()
        .shape()
        .iter()
        .zip(shard.shape().iter())
        .enumerate()
    {
        let mut own = Vec::from_iter(shard.ranges(dim).flatten().map(Some));
        own.resize(held as usize, None);
        let within =
            |outer: Option<u64>| own.iter().map(move |&index| Some(outer? * whole + index?));
        indices = indices.into_iter().flat_map(within).collect();
    }
    let first = BuildHasherDefault::<DefaultHasher>::default().hash_one((name, step));
    let label = |index: u64| (first.wrapping_add(index) as u32).to_le_bytes();
    indices
        .into_iter()
        .flat_map(|index| index.map_or([UNTOUCHED; 4], label))
        .collect()
}

pub fn shard_of(placements: &Placements, rank: u32, name: &str, step: u32) -> Vec<u8> {
    labelled(
        name,
        &placements.tensor(name).unwrap().shard(rank).unwrap(),
        step,
    )
}

/// The shards that some unjoined arrays stand for.
pub fn shards(
    placements: &Placements,
    rank: u32,
    arrays: &[TensorInfo],
    step: u32,
) -> Vec<Vec<u8>> {
    arrays
        .iter()
        .map(|array| shard_of(placements, rank, array.name(), step))
        .collect()
}
