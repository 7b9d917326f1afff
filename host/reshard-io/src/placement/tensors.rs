//! The tensors that a config stands for, under Hugging Face's names.

use shardwright_config_io::ModelConfig;
use shardwright_cost_model::{Architecture, Experts, Latent, QkNorm};

use crate::checkpoint::MAX_TENSORS;
use crate::error::{Error, Result};
use crate::{Dtype, TensorInfo};

/// How the routed experts of a layer are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExpertStorage {
    /// Each under its own number, as in Hugging Face's files: `experts.3.up_proj.weight`.
    #[default]
    Separate,
    /// Stacked, as in a live model of Transformers 5: `experts.gate_up_proj` and `experts.down_proj`.
    Stacked,
}

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Llama,
    /// Llama's, with the projections of attention and of the MLP each fused.
    Phi3,
    /// Llama's, with the projections of the MLP fused.
    Glm,
    /// Llama's, with a row for each head in the norms of queries and keys.
    Cohere,
    /// Llama's, with other names for those norms, for the router and for the shared expert.
    Hunyuan,
    /// Llama's attention, and GPT-2's names in the MLP.
    Starcoder2,
    /// Llama's, with experts under `block_sparse_moe`.
    Mixtral,
    /// Mixtral's, with a bias beside the router.
    MiniMax,
    /// Llama's, with experts that are always stacked, as `[experts, in, out]` and with biases.
    GptOss,
    /// Llama's, with a bias beside the router that steers it and is not trained.
    BiasedRouter,
    Gpt2,
}

const USUAL_NORMS: &[&str] = &["input_layernorm", "post_attention_layernorm"];
const GEMMA_NORMS: &[&str] = &[
    "input_layernorm",
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
];
const GLM4_NORMS: &[&str] = &[
    "input_layernorm",
    "post_attention_layernorm",
    "post_self_attn_layernorm",
    "post_mlp_layernorm",
];
const OLMO2_NORMS: &[&str] = &["post_attention_layernorm", "post_feedforward_layernorm"];

/// Each family whose tensors can be listed, with its style and the norms of a layer.
#[rustfmt::skip]
const FAMILIES: &[(&[&str], Style, &[&str])] = &[
    (&["llama", "mistral", "ministral", "granite", "smollm3", "qwen2", "qwen3", "gemma"], Style::Llama, USUAL_NORMS),
    (&["qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v2"], Style::Llama, USUAL_NORMS),
    (&["gemma2", "gemma3", "gemma3_text"], Style::Llama, GEMMA_NORMS),
    (&["olmo"], Style::Llama, &[]),
    (&["olmo2", "olmo3", "exaone4"], Style::Llama, OLMO2_NORMS),
    (&["ministral3", "seed_oss", "ernie4_5"], Style::Llama, USUAL_NORMS),
    (&["glm"], Style::Glm, USUAL_NORMS),
    (&["glm4"], Style::Glm, GLM4_NORMS),
    (&["cohere", "cohere2"], Style::Cohere, &["input_layernorm"]),
    (&["hunyuan_v1_dense", "hunyuan_v1_moe"], Style::Hunyuan, USUAL_NORMS),
    (&["starcoder2"], Style::Starcoder2, USUAL_NORMS),
    (&["minimax_m2"], Style::MiniMax, USUAL_NORMS),
    (&["gpt_oss"], Style::GptOss, USUAL_NORMS),
    (&["phi3"], Style::Phi3, USUAL_NORMS),
    (&["mixtral"], Style::Mixtral, USUAL_NORMS),
    (&["deepseek_v3", "kimi_k2", "glm4_moe", "glm4_moe_lite"], Style::BiasedRouter, USUAL_NORMS),
    (&["gpt2"], Style::Gpt2, &["ln_1", "ln_2"]),
];

/// The weights of a config's language model, all of one element type, as transformers names and
/// shapes them. A tied head is left out, as it is from a checkpoint; so are a vision tower, a
/// prediction layer and the scales of quantised weights.
///
/// ```
/// use shardwright_config_io::ModelConfig;
/// use shardwright_reshard_io::{Dtype, ExpertStorage, model_tensors};
///
/// let config = ModelConfig::parse(r#"{"model_type": "gpt2", "n_embd": 768, "n_layer": 12}"#, "config.json")?;
/// let tensors = model_tensors(&config, Dtype::F32, ExpertStorage::Separate)?;
/// let bytes: u64 = tensors.iter().map(|tensor| tensor.bytes()).sum();
/// assert_eq!(bytes, 4 * config.model().parameters().0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If the family is one whose tensors cannot be listed, or it has more than 4,000,000 tensors.
pub fn model_tensors(
    config: &ModelConfig,
    dtype: Dtype,
    experts: ExpertStorage,
) -> Result<Vec<TensorInfo>> {
    let model_type = config.model_type();
    let family = FAMILIES
        .iter()
        .find(|family| family.0.contains(&model_type));
    let Some(&(_, style, norms)) = family else {
        let known: Vec<_> = FAMILIES
            .iter()
            .flat_map(|family| family.0)
            .copied()
            .collect();
        return Err(Error::options(format!(
            "the tensors of a {model_type} model cannot be listed from its config, so name them yourself; those of these can: {}",
            known.join(", ")
        )));
    };
    let mut list = List {
        model: config.model().architecture(),
        style,
        dtype,
        tensors: Vec::new(),
    };
    list.ends()?;
    for layer in 0..list.model.layers {
        if style == Style::Gpt2 {
            list.gpt2_layer(&format!("transformer.h.{layer}"), norms)?;
            continue;
        }
        let at = format!("model.layers.{layer}");
        for norm in norms {
            list.norm(&format!("{at}.{norm}"), list.hidden())?;
        }
        match list.model.latent {
            Some(latent) => list.latent_attention(&format!("{at}.self_attn"), latent)?,
            None => list.attention(&format!("{at}.self_attn"))?,
        }
        match list.model.experts.filter(|_| config.has_experts(layer)) {
            Some(mixture) => list.mixture(&at, mixture, experts)?,
            None => list.mlp(&format!("{at}.mlp"), list.model.mlp_width)?,
        }
    }
    Ok(list.tensors)
}

struct List<'a> {
    model: &'a Architecture,
    style: Style,
    dtype: Dtype,
    tensors: Vec<TensorInfo>,
}

impl List<'_> {
    fn hidden(&self) -> u64 {
        self.model.hidden.into()
    }

    fn add(&mut self, module: &str, name: &str, shape: &[u64]) -> Result<()> {
        if self.tensors.len() == MAX_TENSORS {
            return Err(Error::options(format!(
                "the model has more than the limit of {MAX_TENSORS} tensors"
            )));
        }
        let tensor = TensorInfo::new(&format!("{module}.{name}"), self.dtype, shape)?;
        self.tensors.push(tensor);
        Ok(())
    }

    fn norm(&mut self, module: &str, width: u64) -> Result<()> {
        if self.model.biases.norm {
            self.add(module, "bias", &[width])?;
        }
        self.add(module, "weight", &[width])
    }

    fn linear(
        &mut self,
        module: &str,
        name: &str,
        [outputs, inputs]: [u64; 2],
        bias: bool,
    ) -> Result<()> {
        let module = format!("{module}.{name}");
        if bias {
            self.add(&module, "bias", &[outputs])?;
        }
        match self.style {
            Style::Gpt2 => self.add(&module, "weight", &[inputs, outputs]),
            _ => self.add(&module, "weight", &[outputs, inputs]),
        }
    }

    fn ends(&mut self) -> Result<()> {
        let vocabulary = [self.model.vocab.into(), self.hidden()];
        let (embedding, norm) = match self.style {
            Style::Gpt2 => ("transformer.wte", "transformer.ln_f"),
            _ => ("model.embed_tokens", "model.norm"),
        };
        self.add(embedding, "weight", &vocabulary)?;
        if self.style == Style::Gpt2 {
            let positions = self.model.learned_positions.into();
            self.add("transformer.wpe", "weight", &[positions, self.hidden()])?;
        }
        if self.model.outer_norms > 0 {
            self.norm(norm, self.hidden())?;
        }
        if !self.model.tied_embeddings {
            self.add("lm_head", "weight", &vocabulary)?;
        }
        Ok(())
    }

    fn gpt2_layer(&mut self, at: &str, norms: &[&str]) -> Result<()> {
        let (hidden, width) = (self.hidden(), self.model.mlp_width.into());
        for norm in norms {
            self.norm(&format!("{at}.{norm}"), hidden)?;
        }
        self.linear(at, "attn.c_attn", [3 * hidden, hidden], true)?;
        self.linear(at, "attn.c_proj", [hidden, hidden], true)?;
        self.linear(at, "mlp.c_fc", [width, hidden], true)?;
        self.linear(at, "mlp.c_proj", [hidden, width], true)
    }

    fn attention(&mut self, at: &str) -> Result<()> {
        let (model, hidden) = (self.model, self.hidden());
        let head = u64::from(model.head_dim);
        let [queries, keys] = [model.heads, model.kv_heads].map(|heads| u64::from(heads) * head);
        let projections: &[_] = match self.style {
            Style::Phi3 => &[("qkv_proj", queries + 2 * keys)],
            _ => &[("q_proj", queries), ("k_proj", keys), ("v_proj", keys)],
        };
        for &(name, width) in projections {
            self.linear(at, name, [width, hidden], model.biases.qkv)?;
        }
        let norms = match self.style {
            Style::Hunyuan => ["query_layernorm", "key_layernorm"],
            _ => ["q_norm", "k_norm"],
        };
        for (name, heads) in norms.into_iter().zip([model.heads, model.kv_heads]) {
            let (module, heads) = (format!("{at}.{name}"), u64::from(heads));
            match model.qk_norm {
                QkNorm::Shared => self.norm(&module, head)?,
                QkNorm::PerHead if self.style == Style::Cohere => {
                    self.add(&module, "weight", &[heads, head])?
                }
                QkNorm::PerHead => self.norm(&module, heads * head)?,
                _ => {}
            }
        }
        if model.attention_sinks {
            self.add(at, "sinks", &[model.heads.into()])?;
        }
        self.linear(
            at,
            "o_proj",
            [hidden, queries],
            model.biases.attention_output,
        )
    }

    fn latent_attention(&mut self, at: &str, latent: Latent) -> Result<()> {
        let (biases, hidden) = (self.model.biases, self.hidden());
        let [heads, head] = [self.model.heads, self.model.head_dim].map(u64::from);
        let [kv_rank, rope, value] =
            [latent.kv_rank, latent.rope_dim, latent.value_dim].map(u64::from);
        let queries = heads * (head + rope);
        match latent.q_rank.map(u64::from) {
            None => self.linear(at, "q_proj", [queries, hidden], false)?,
            Some(q_rank) => {
                self.linear(at, "q_a_proj", [q_rank, hidden], biases.qkv)?;
                self.norm(&format!("{at}.q_a_layernorm"), q_rank)?;
                self.linear(at, "q_b_proj", [queries, q_rank], false)?;
            }
        }
        self.linear(
            at,
            "kv_a_proj_with_mqa",
            [kv_rank + rope, hidden],
            biases.qkv,
        )?;
        self.norm(&format!("{at}.kv_a_layernorm"), kv_rank)?;
        self.linear(at, "kv_b_proj", [heads * (head + value), kv_rank], false)?;
        self.linear(
            at,
            "o_proj",
            [hidden, heads * value],
            biases.attention_output,
        )
    }

    fn mlp(&mut self, at: &str, width: u32) -> Result<()> {
        let (hidden, width, bias) = (self.hidden(), u64::from(width), self.model.biases.mlp);
        let (inputs, output): (&[_], _) = match self.style {
            Style::Starcoder2 => (&[("c_fc", width)], "c_proj"),
            Style::Phi3 | Style::Glm => (&[("gate_up_proj", 2 * width)], "down_proj"),
            Style::Mixtral | Style::MiniMax => (&[("w1", width), ("w3", width)], "w2"),
            _ => (&[("gate_proj", width), ("up_proj", width)], "down_proj"),
        };
        for &(name, width) in inputs {
            self.linear(at, name, [width, hidden], bias)?;
        }
        self.linear(at, output, [hidden, width], bias)
    }

    fn mixture(&mut self, layer: &str, experts: Experts, storage: ExpertStorage) -> Result<()> {
        let at = match (self.style, storage) {
            (Style::Mixtral | Style::MiniMax, ExpertStorage::Separate) => {
                format!("{layer}.block_sparse_moe")
            }
            _ => format!("{layer}.mlp"),
        };
        let [routed, width] = [experts.routed, experts.width].map(u64::from);
        let hidden = self.hidden();
        if self.style == Style::GptOss {
            self.linear(&at, "router", [routed, hidden], true)?;
            for (name, inputs, outputs) in [("gate_up", hidden, 2 * width), ("down", width, hidden)]
            {
                self.add(
                    &at,
                    &format!("experts.{name}_proj"),
                    &[routed, inputs, outputs],
                )?;
                self.add(
                    &at,
                    &format!("experts.{name}_proj_bias"),
                    &[routed, outputs],
                )?;
            }
            return Ok(());
        }
        let (router, shared) = match self.style {
            Style::Hunyuan => ("gate.wg", "shared_mlp"),
            _ => ("gate", "shared_experts"),
        };
        self.linear(&at, router, [routed, hidden], false)?;
        match self.style {
            Style::BiasedRouter => self.add(&at, "gate.e_score_correction_bias", &[routed])?,
            Style::MiniMax => self.add(&at, "e_score_correction_bias", &[routed])?,
            _ => {}
        }
        match storage {
            ExpertStorage::Separate => (0..routed).try_for_each(|expert| {
                self.mlp(&format!("{at}.experts.{expert}"), experts.width)
            })?,
            ExpertStorage::Stacked => {
                self.add(&at, "experts.gate_up_proj", &[routed, 2 * width, hidden])?;
                self.add(&at, "experts.down_proj", &[routed, hidden, width])?;
            }
        }
        if experts.shared_gate {
            self.linear(&at, "shared_expert_gate", [1, hidden], false)?;
            self.mlp(&format!("{at}.shared_expert"), experts.shared_width)?;
        } else if experts.shared_width > 0 {
            self.mlp(&format!("{at}.{shared}"), experts.shared_width)?;
        }
        Ok(())
    }
}
