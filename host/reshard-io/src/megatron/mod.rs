//! How Megatron and MindSpeed-LLM name a model's tensors, cut them and pack them. Their readers
//! and writers both ask this module.
//!
//! In between, a model is *whole*: each tensor is joined over its ranks and has the name that
//! Megatron's local layers give it, with the numbers of its layer and expert in the whole model, as
//! in `decoder.layers.3.mlp.experts.17.linear_fc1.weight`.

pub(crate) mod flat;
mod grid;
pub(crate) mod halves;
pub(crate) mod names;
pub(crate) mod optimizer;
mod slot;

pub(crate) use grid::{Grid, Holder};
pub(crate) use names::Dialect;
pub(crate) use slot::{Cut, Position, Slot};

use shardwright_reshard_math::Region;

use crate::pickle::Value;
use crate::view::View;

pub(crate) const TRACKER: &str = "latest_checkpointed_iteration.txt";
pub(crate) const RELEASE: &str = "release";
pub(crate) const RANK_FILE: &str = "model_optim_rng.pt";
pub(crate) const OPTIMIZER_FILE: &str = "distrib_optim.pt";
pub(crate) const BACKEND_FILE: &str = "metadata.json";
pub(crate) const COMMON_FILE: &str = "common.pt";
/// From 0.21 on, what a run has consumed is counted in this file, and no longer among the arguments.
pub(crate) const PROGRESS_FILE: &str = "train_state.pt";
pub(crate) const PROGRESS_ENTRIES: &str = "train_state";
/// A list of one dict, with the arguments and the run's progress. Every form is read into this entry.
pub(crate) const COMMON_ENTRY: &str = "common_state/shard_0_1";
/// What the names of flat buffers in `torch_dist` start with, before their model-parallel rank.
pub(crate) const OPTIMIZER_PREFIX: &str = "optimizer.distributed.dp_group_idx_";
pub(crate) const RNG_ENTRIES: &str = "rng_state/shard_";

/// The arguments that say how a checkpoint is laid out or where it lies, and nothing about the run.
pub(crate) const LAYOUT_ARGUMENTS: [&str; 26] = [
    "account_for_embedding_in_pipeline_split",
    "account_for_loss_in_pipeline_split",
    "reuse_fp32_param",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "transformer_pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "expert_model_parallel_size",
    "expert_tensor_parallel_size",
    "num_layers_per_virtual_pipeline_stage",
    "num_virtual_stages_per_pipeline_rank",
    "decoder_first_pipeline_num_layers",
    "decoder_last_pipeline_num_layers",
    "pipeline_model_parallel_layout",
    "num_layer_list",
    "noop_layers",
    "schedules_method",
    "moe_tp_extend_ep",
    "mla_mm_split",
    "moe_grouped_gemm",
    "ckpt_format",
    "use_dist_ckpt",
    "no_save_rng",
    "hf_path",
    "load_dir",
    "save_dir",
];

/// Those that only MindSpeed-LLM has.
const MINDSPEED_ARGUMENTS: [&str; 5] = [
    "model_type_hf",
    "num_layer_list",
    "noop_layers",
    "mla_mm_split",
    "moe_tp_extend_ep",
];

/// Takes some keys out of a dict.
pub(crate) fn remove_all(dict: &mut Value, keys: &[&str]) {
    for key in keys {
        dict.remove(key);
    }
}

pub(crate) fn iteration_folder(iteration: u64) -> String {
    format!("iter_{iteration:07}")
}

pub(crate) fn rng_entry(stage: u32, tp: u32, grid: &Grid) -> String {
    format!("{RNG_ENTRIES}{stage}.{tp}_{}.{}", grid.pp, grid.tp)
}

/// The first and the last few elements of a tensor that has any.
pub(crate) fn corners(view: &View) -> [Region; 2] {
    const SAMPLE: u64 = 16;
    let mut size = vec![1; view.shape.len()];
    if let Some((size, &len)) = size.last_mut().zip(view.shape.last()) {
        *size = SAMPLE.min(len);
    }
    let last = Vec::from_iter(view.shape.iter().zip(&size).map(|(len, size)| len - size));
    [vec![0; size.len()], last]
        .map(|start| Region::new(&start, &size).expect("a part of the tensor"))
}

/// The attributes of the trainer's `argparse.Namespace`.
#[derive(Clone, Debug)]
pub(crate) struct Args(pub Value);

impl Args {
    /// Those in a checkpoint's top dict.
    pub fn of(common: &Value) -> Self {
        match common.get("args").state() {
            args if args.is_dict() => Self(args.clone()),
            _ => Self(Value::empty_dict()),
        }
    }

    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.0.set(name, value);
    }

    pub fn get(&self, name: &str) -> &Value {
        self.0.get(name)
    }

    /// Whether it is there, if only as None.
    pub fn has(&self, name: &str) -> bool {
        self.0.named().any(|(own, _)| own == name)
    }

    /// Whether they describe the whole model, so that what they do not switch on is off. Every release of the trainers
    /// has this argument, and neither MindSpeed-LLM's converter nor a bare save does.
    pub fn is_complete(&self) -> bool {
        self.has("rotary_seq_len_interpolation_factor")
    }

    /// Whether a config's keys were copied among them, as MindSpeed-LLM's converter does.
    pub fn holds_config(&self) -> bool {
        self.has("num_hidden_layers")
    }

    /// The part of a key of latent attention that is not rotated. A config means the whole key by the same name.
    pub fn latent_key_width(&self) -> Option<u32> {
        self.count("qk_head_dim")
            .filter(|_| !self.holds_config() && self.is_set("multi_latent_attention"))
    }

    /// `None` also for 0, which Megatron uses for "not given".
    pub fn count(&self, name: &str) -> Option<u32> {
        let count = u32::try_from(self.get(name).count()?).ok()?;
        (count > 0).then_some(count)
    }

    pub fn flag(&self, name: &str) -> Option<bool> {
        match self.get(name) {
            Value::Bool(flag) => Some(*flag),
            _ => None,
        }
    }

    pub fn is_set(&self, name: &str) -> bool {
        self.get(name).is_true()
    }

    /// MindSpeed-LLM's converter has only Hugging Face's name for them.
    pub fn kv_heads(&self) -> Option<u32> {
        let is_grouped = self.flag("group_query_attention") != Some(false);
        let groups = self.count("num_query_groups").filter(|_| is_grouped);
        let heads = self.count("num_attention_heads");
        groups.or(self.count("num_key_value_heads")).or(heads)
    }

    /// The size of the vocabulary. Until it got an argument for its last token, the null tokenizer added one.
    pub fn words(&self) -> Option<u32> {
        let is_null = self.get("tokenizer_type").text() == Some("NullTokenizer");
        let adds_one = is_null && !self.has("null_tokenizer_eod_id");
        self.count("vocab_size")?.checked_add(adds_one.into())
    }

    /// Whether its release can group the experts of local layers. Megatron dropped that in 0.17, with this argument.
    pub fn groups_local_experts(&self) -> bool {
        self.is_mindspeed() || self.has("moe_use_legacy_grouped_gemm")
    }

    pub fn is_tied(&self) -> bool {
        self.flag("untie_embeddings_and_output_weights") == Some(false)
    }

    pub fn is_mindspeed(&self) -> bool {
        let mut names = self.0.named();
        names.any(|(name, _)| MINDSPEED_ARGUMENTS.contains(&name))
    }

    /// How many of `num_layers` are empty slots. MindSpeed's converter lists them in text, and its
    /// trainer in a set.
    pub fn empty_layers(&self) -> u32 {
        let listed = self.get("noop_layers");
        let slots = listed.text().unwrap_or_default().split(',');
        let in_text = slots.filter(|slot| !slot.trim().is_empty()).count();
        (in_text + listed.items().len() + listed.argument(0).items().len()) as u32
    }

    pub fn layers(&self) -> Option<u32> {
        let slots = self.count("num_layers")?;
        Some(slots.saturating_sub(self.empty_layers()))
    }
}
