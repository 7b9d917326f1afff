//! One rank's share of a model under tensor parallelism whose bits do not depend on the degree.

use std::ops::Range;

use shardwright_det_pipeline::Partition;
use shardwright_families::{CutKind, Heads};
use shardwright_reshard_math::{Layout, Mesh, Shard, Split};

use crate::error::{Error, Result};
use crate::rules::{Cutter, Refusal, Ruling};
use crate::{
    AnyConfig, Dtype, ExpertStorage, ModelConfig, Pieces, Rules, TensorInfo, model_tensors,
};

/// A part of a model that is cut into [`Pieces`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Block {
    /// Each piece is one key-value head with its query heads.
    Attention,
    /// Each piece is a slice of the inner width, of a dense MLP and of every expert.
    Mlp,
    /// Each piece is a run of tokens, of the embedding and of the output layer.
    Vocabulary,
}

/// How many pieces the blocks have whose number the model leaves open. These decide the bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cuts {
    /// The slices of an MLP; 8 by default.
    pub mlp: u32,
    /// The slices of the vocabulary; 8 by default.
    pub vocabulary: u32,
}

impl Default for Cuts {
    fn default() -> Self {
        Self {
            mlp: 8,
            vocabulary: 8,
        }
    }
}

/// The heads, the pieces and the weights of one rank among any number.
///
/// [`Placements`](crate::Placements) cuts a tensor once for each rank, as trainers and engines do, so its shards
/// change with the degree. Here the pieces never change, no head is copied, and nothing is padded. The degree need not
/// divide anything: some ranks then have a piece more than others, or none.
///
/// ```
/// use shardwright_placement::{Block, Cuts, Dtype, ModelConfig, Share};
///
/// let text = r#"{"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576,
///     "num_attention_heads": 9, "num_key_value_heads": 3}"#;
/// let config = ModelConfig::parse(text, "config.json")?;
/// let share = Share::new(&config, Dtype::Bf16, Cuts::default(), 0, 2)?;
/// assert_eq!((share.heads(), share.kv_heads()), (0..6, 0..2));
/// assert_eq!(share.pieces(Block::Mlp), 0..4);
///
/// let mut outputs = share.shards().filter(|(tensor, ..)| tensor.name().ends_with(".0.self_attn.o_proj.weight"));
/// let (_, piece, shard) = outputs.nth(1).unwrap();
/// assert_eq!((piece, format!("{:?}", shard.region().unwrap())), (Some(1), "[0..576, 192..384]".into()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Share {
    rank: u32,
    heads_in_group: u32,
    /// In the order of the variants of [`Block`].
    blocks: [Dealt; 3],
    tensors: Vec<CutTensor>,
}

/// The pieces of a block, and who has them.
#[derive(Clone, Debug)]
struct Dealt {
    pieces: Pieces,
    leaves: Partition<'static>,
    /// Where the columns of each rank end.
    column_ends: Vec<u64>,
}

#[derive(Clone, Debug)]
struct CutTensor {
    info: TensorInfo,
    /// `None` if every rank has all of it.
    block: Option<Block>,
    /// Its mesh has a position for each piece.
    layout: Layout,
}

impl Share {
    /// The share of `rank` among `ranks`, in the [`model_tensors`] of a config.
    ///
    /// # Errors
    /// If there is no such rank or a cut is 0, the model has heads that are not in its key-value groups, as linear
    /// attention does, or a tensor cannot be cut so.
    pub fn new(
        config: &ModelConfig,
        dtype: Dtype,
        cuts: Cuts,
        rank: u32,
        ranks: u32,
    ) -> Result<Self> {
        let sizes = config.model().architecture();
        let attention_width = u64::from(sizes.heads) * u64::from(sizes.head_dim);
        let expert_width = sizes.experts.map(|experts| experts.width);
        let mlp_width = expert_width.filter(|_| sizes.mlp_width == 0);
        let deal = |pieces| Dealt::new(pieces, rank, ranks);
        let mut share = Self {
            rank,
            heads_in_group: sizes.heads / sizes.kv_heads,
            blocks: [
                deal(Pieces::groups(attention_width, sizes.kv_heads)?)?,
                deal(Pieces::slices(
                    mlp_width.unwrap_or(sizes.mlp_width).into(),
                    cuts.mlp,
                )?)?,
                deal(Pieces::slices(sizes.vocab.into(), cuts.vocabulary)?)?,
            ],
            tensors: Vec::new(),
        };
        let mut tensors = model_tensors(config, dtype, ExpertStorage::Separate)?;
        tensors.sort_unstable_by(|a, b| a.name().cmp(b.name()));
        let model = AnyConfig::from(config);
        let rules = Rules::default().for_model(&model);
        let cutter = Cutter {
            tensors: &Vec::from_iter(&tensors),
            model: &model,
            degree: "a piece count of",
            tp: 1,
            axis: 0,
            vocab_multiple: 1,
        };
        for tensor in &tensors {
            let cut = share.cut(&cutter, tensor, &rules.find(tensor.name()));
            share.tensors.push(cut.map_err(|refusal| match refusal {
                Refusal::Other(problem) => Error::tensor(tensor.name(), problem),
                _ => Error::tensor(tensor.name(), "no rule says how to cut it"),
            })?);
        }
        Ok(share)
    }

    fn cut(
        &self,
        cutter: &Cutter<'_>,
        tensor: &TensorInfo,
        ruling: &Ruling<'_>,
    ) -> Result<CutTensor, Refusal> {
        let laid_out = |block: Option<Block>, split: Option<Split>| {
            let count = block.map_or(1, |block| self.dealt(block).pieces.count());
            let layout = Mesh::new(&[count])
                .and_then(|mesh| Layout::new(tensor.shape(), mesh, split.as_slice()));
            Ok(CutTensor {
                info: tensor.clone(),
                block,
                layout: layout.map_err(|error| error.to_string())?,
            })
        };
        let rule = ruling.rule.ok_or(Refusal::NoSplit)?;
        let Some(dim) = cutter.cut_dimension(tensor, ruling, rule)? else {
            return laid_out(None, None);
        };
        let is_grouped = |heads: &Heads| matches!(heads, Heads::Query | Heads::Kv);
        let block = match &rule.heads[..] {
            _ if rule.cut.kind == CutKind::Vocabulary => Block::Vocabulary,
            [] => Block::Mlp,
            heads if heads.iter().all(is_grouped) => Block::Attention,
            _ => return Err("its heads are in no key-value group".to_owned().into()),
        };
        let tp = self.dealt(block).pieces.count();
        let split = if block == Block::Attention || rule.cut.parts > 1 {
            Cutter { tp, ..*cutter }.split(tensor, ruling)?
        } else if tensor.shape()[dim] < tp.into() {
            return Err(format!("dimension {dim} is too short for {tp} pieces").into());
        } else {
            Some(Split::balanced(dim, 0))
        };
        laid_out(Some(block), split)
    }

    fn dealt(&self, block: Block) -> &Dealt {
        &self.blocks[block as usize]
    }

    /// The rank's query heads.
    pub fn heads(&self) -> Range<u32> {
        let groups = self.kv_heads();
        groups.start * self.heads_in_group..groups.end * self.heads_in_group
    }

    /// The rank's key-value heads, which are its pieces of attention.
    pub fn kv_heads(&self) -> Range<u32> {
        self.pieces(Block::Attention)
    }

    /// The rank's pieces of a block.
    pub fn pieces(&self, block: Block) -> Range<u32> {
        let own = self.leaves(block).range(self.rank);
        own.start as u32..own.end as u32
    }

    /// The pieces of every rank, as the leaves of the sum that ends the block.
    pub fn leaves(&self, block: Block) -> Partition<'static> {
        self.dealt(block).leaves
    }

    /// The columns of a piece: those of its query heads, of the dense MLP, or its tokens. Empty past the last piece.
    pub fn columns(&self, block: Block, piece: u32) -> Range<u64> {
        self.dealt(block).pieces.columns(piece).unwrap_or(0..0)
    }

    /// The columns of every rank, as the counts of the all-gather that joins them, such as that of the logits.
    #[allow(clippy::missing_panics_doc, reason = "the ends were made in order")]
    pub fn counts(&self, block: Block) -> Partition<'_> {
        Partition::from_ends(&self.dealt(block).column_ends).expect("ends that ascend")
    }

    /// What the rank loads, in the order of the names: each of its pieces of a tensor, with the number of that piece,
    /// or the whole of a tensor that is not cut.
    pub fn shards(&self) -> impl Iterator<Item = (&TensorInfo, Option<u32>, Shard<'_>)> {
        self.tensors.iter().flat_map(|tensor| {
            let pieces = tensor.block.map_or(0..1, |block| self.pieces(block));
            pieces.filter_map(|piece| {
                let shard = tensor.layout.shard(piece).ok()?;
                Some((&tensor.info, tensor.block.map(|_| piece), shard))
            })
        })
    }
}

impl Dealt {
    fn new(pieces: Pieces, rank: u32, ranks: u32) -> Result<Self> {
        pieces.held_by(rank, ranks)?;
        let leaves = pieces.dealt(ranks)?;
        // The first rank always has a piece.
        let end = |leaves: u64| pieces.columns(leaves as u32 - 1).map_or(0, |last| last.end);
        Ok(Self {
            pieces,
            leaves,
            column_ends: leaves.ends().map(end).collect(),
        })
    }
}
