//! The sizes that tensors' shapes are written in, as they are in one layer.

use std::collections::BTreeMap;

use shardwright_cost_model::{Architecture, Experts, LinearAttention};

/// What a family read from a config and an [`Architecture`] has no field for: by name, one number
/// for the whole model or one for each layer.
pub(crate) type Facts = BTreeMap<&'static str, Vec<u32>>;

/// How many prediction layers are numbered after the last layer.
pub(crate) const PREDICTION_LAYERS: &str = "num_nextn_predict_layers";

/// Whether the MLPs have biases though the routed experts do not, which an `Architecture` cannot say.
pub(crate) const HAS_UNROUTED_BIAS: &str = "has biases in its MLPs";

/// Facts that several families state for each layer.
pub(crate) const HAS_EXPERTS: &str = "has experts";
pub(crate) const IS_LINEAR: &str = "has linear attention";
pub(crate) const HAS_INDEXER: &str = "has an indexer";
pub(crate) const HEAD_DIM: &str = "head_dim";
pub(crate) const KV_HEADS: &str = "num_key_value_heads";
pub(crate) const MLP_WIDTH: &str = "intermediate_size";

pub(crate) type Size = fn(&Sizes<'_>) -> u64;
pub(crate) type Test = fn(&Sizes<'_>) -> bool;

#[derive(Clone, Copy)]
pub(crate) struct Sizes<'a> {
    pub model: &'a Architecture,
    pub facts: &'a Facts,
    pub layer: u32,
    /// What the enclosing module was given as its [width](crate::module::Module::width).
    pub width: u64,
}

impl Sizes<'_> {
    pub fn stated(&self, fact: &str) -> Option<u32> {
        match &self.facts.get(fact)?[..] {
            [everywhere] => Some(*everywhere),
            by_layer => by_layer.get(self.layer as usize).copied(),
        }
    }

    /// 0 if the family did not state it.
    pub fn fact(&self, fact: &str) -> u64 {
        self.stated(fact).unwrap_or(0).into()
    }

    pub fn is(&self, fact: &str) -> bool {
        self.fact(fact) > 0
    }

    pub fn mixture(&self) -> Experts {
        self.model.experts.unwrap_or_default()
    }

    pub fn linear(&self) -> LinearAttention {
        self.model.linear_attention.unwrap_or_default()
    }
}

pub(crate) const ONE: Size = |_| 1;
pub(crate) const WIDTH: Size = |at| at.width;
pub(crate) const HIDDEN: Size = |at| at.model.hidden.into();
pub(crate) const VOCAB: Size = |at| at.model.vocab.into();
pub(crate) const LAYERS: Size = |at| at.model.layers.into();
pub(crate) const MLP: Size = |at| at.stated(MLP_WIDTH).unwrap_or(at.model.mlp_width).into();

pub(crate) const HEADS: Size = |at| at.model.heads.into();
pub(crate) const KEY_HEADS: Size = |at| at.stated(KV_HEADS).unwrap_or(at.model.kv_heads).into();
pub(crate) const HEAD: Size = |at| at.stated(HEAD_DIM).unwrap_or(at.model.head_dim).into();
pub(crate) const QUERIES: Size = |at| HEADS(at) * HEAD(at);
pub(crate) const KEYS: Size = |at| KEY_HEADS(at) * HEAD(at);
pub(crate) const QKV: Size = |at| QUERIES(at) + 2 * KEYS(at);

pub(crate) const EXPERTS: Size = |at| at.mixture().routed.into();
pub(crate) const EXPERT: Size = |at| at.mixture().width.into();
pub(crate) const SHARED: Size = |at| at.mixture().shared_width.into();

pub(crate) const LINEAR_HEADS: Size = |at| at.linear().value_heads.into();
pub(crate) const LINEAR_HEAD: Size = |at| at.linear().value_dim.into();
pub(crate) const LINEAR_VALUES: Size = |at| LINEAR_HEADS(at) * LINEAR_HEAD(at);
pub(crate) const LINEAR_QKV: Size =
    |at| 2 * u64::from(at.linear().key_heads) * u64::from(at.linear().key_dim) + LINEAR_VALUES(at);
pub(crate) const CONVOLUTION: Size = |at| at.linear().convolution.into();

pub(crate) const ALWAYS: Test = |_| true;
pub(crate) const NEVER: Test = |_| false;
pub(crate) const SPARSE: Test = |at| at.is(HAS_EXPERTS);
pub(crate) const DENSE: Test = |at| !at.is(HAS_EXPERTS);
pub(crate) const LINEAR: Test = |at| at.is(IS_LINEAR);
pub(crate) const SOFTMAX: Test = |at| !at.is(IS_LINEAR);
pub(crate) const QKV_BIAS: Test = |at| at.model.biases.qkv;
pub(crate) const OUTPUT_BIAS: Test = |at| at.model.biases.attention_output;
pub(crate) const MLP_BIAS: Test = |at| at.model.biases.mlp || at.is(HAS_UNROUTED_BIAS);
