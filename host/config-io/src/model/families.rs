//! The known values of `model_type`, with the defaults that the transformers library gives them.

use shardwright_cost_model::Architecture;

use super::reader::Reader;
use super::{classic, gemma4, hybrids, latent, mixtures, modern};
use crate::Error;

type Read = fn(&mut Reader) -> Result<Architecture, Error>;

pub struct Family {
    pub name: &'static str,
    pub read: Read,
    pub defaults: Defaults,
}

/// `None` means that the size follows from the others.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub layers: u32,
    pub hidden: u32,
    pub heads: u32,
    pub vocab: u32,
    pub mlp_width: Option<u32>,
    pub kv_heads: Option<u32>,
    pub head_dim: Option<u32>,
    pub tied: bool,
    /// Whether transformers heeds `tie_word_embeddings`.
    pub may_tie: bool,
}

const fn family(name: &'static str, read: Read, sizes: [u32; 4]) -> Family {
    let [layers, hidden, heads, vocab] = sizes;
    Family {
        name,
        read,
        defaults: Defaults {
            layers,
            hidden,
            heads,
            vocab,
            mlp_width: None,
            kv_heads: None,
            head_dim: None,
            tied: false,
            may_tie: true,
        },
    }
}

impl Family {
    const fn mlp(mut self, width: u32) -> Self {
        self.defaults.mlp_width = Some(width);
        self
    }

    const fn kv(mut self, heads: u32) -> Self {
        self.defaults.kv_heads = Some(heads);
        self
    }

    const fn head(mut self, width: u32) -> Self {
        self.defaults.head_dim = Some(width);
        self
    }

    const fn never_tied(mut self) -> Self {
        self.defaults.may_tie = false;
        self
    }

    const fn tied(mut self) -> Self {
        self.defaults.tied = true;
        self
    }
}

pub static LLAMA: &Family = &FAMILIES[0];

/// Each line gives a name, the function that reads it, and its default layers, hidden size, heads and
/// vocabulary.
#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("llama", modern::llama, [32, 4096, 32, 32_000]).mlp(11_008),
    family("mistral", modern::mistral, [32, 4096, 32, 32_000]).mlp(14_336).kv(8),
    family("ministral", modern::mistral, [32, 4096, 32, 32_000]).mlp(14_336).kv(8),
    family("ministral3", modern::phi3, [34, 4096, 32, 131_072]).mlp(14_336).kv(8).head(128),
    family("granite", modern::llama, [32, 4096, 32, 32_000]).mlp(11_008),
    family("smollm3", modern::llama, [36, 2048, 16, 128_256]).mlp(11_008).kv(4).tied(),
    family("phi3", modern::phi3, [32, 3072, 32, 32_064]).mlp(8192),
    family("qwen2", modern::qwen2, [32, 4096, 32, 151_936]).mlp(22_016),
    family("qwen2_vl_text", modern::qwen2, [80, 8192, 64, 152_064]).mlp(29_568).kv(8),
    family("qwen2_5_vl_text", modern::qwen2, [80, 8192, 64, 152_064]).mlp(29_568).kv(8),
    family("qwen3", modern::qwen3, [32, 4096, 32, 151_936]).mlp(22_016).head(128),
    family("qwen3_vl_text", modern::qwen3, [32, 4096, 32, 151_936]).mlp(22_016).head(128),
    family("gemma", modern::gemma, [28, 3072, 16, 256_000]).mlp(24_576).kv(16).head(256).tied(),
    family("gemma2", modern::gemma2, [26, 2304, 8, 256_000]).mlp(9216).kv(4).head(256).tied(),
    family("gemma3", modern::gemma3, [26, 2304, 8, 262_208]).mlp(9216).kv(4).head(256).tied(),
    family("gemma3_text", modern::gemma3, [26, 2304, 8, 262_208]).mlp(9216).kv(4).head(256).tied(),
    family("gemma4_text", gemma4::text, [30, 2304, 8, 262_144]).mlp(9216).kv(4).head(256).tied(),
    family("gemma4_unified_text", gemma4::unified, [30, 2304, 8, 262_144]).mlp(9216).kv(4).head(256).tied(),
    family("glm", modern::glm, [40, 4096, 32, 151_552]).mlp(13_696).kv(2).head(128),
    family("glm4", modern::glm4, [40, 4096, 32, 151_552]).mlp(13_696).kv(2).head(128),
    family("glm4v_text", modern::glm4, [40, 4096, 32, 151_552]).mlp(13_696).kv(2),
    family("olmo", modern::olmo, [32, 4096, 32, 50_304]).mlp(11_008),
    family("olmo2", modern::olmo2, [32, 4096, 32, 50_304]).mlp(11_008),
    family("olmo3", modern::olmo3, [32, 4096, 32, 50_304]).mlp(11_008),
    family("cohere", modern::cohere, [40, 8192, 64, 256_000]).mlp(22_528).tied(),
    family("cohere2", modern::cohere2, [40, 8192, 64, 256_000]).mlp(22_528).tied(),
    family("exaone4", modern::exaone4, [32, 4096, 32, 102_400]).mlp(16_384).kv(32),
    family("seed_oss", modern::seed, [64, 4096, 80, 155_136]).mlp(27_648).kv(8).head(128),
    family("ernie4_5", modern::ernie, [18, 1024, 16, 103_424]).mlp(3072).kv(2).head(128).tied(),
    family("hunyuan_v1_dense", modern::qwen3, [32, 4096, 32, 290_943]).mlp(11_008),
    family("mixtral", mixtures::mixtral, [32, 4096, 32, 32_000]).mlp(14_336).kv(8),
    family("granitemoe", mixtures::granite, [32, 4096, 32, 32_000]).mlp(11_008),
    family("olmoe", mixtures::olmoe, [16, 2048, 16, 50_304]).mlp(2048),
    family("phimoe", mixtures::phi, [32, 4096, 32, 32_064]).mlp(6400).kv(8),
    family("qwen2_moe", mixtures::qwen2, [24, 2048, 16, 151_936]).mlp(5632),
    family("qwen3_moe", mixtures::qwen3, [24, 2048, 32, 151_936]).mlp(6144).kv(4),
    family("qwen3_vl_moe_text", mixtures::qwen3_vl, [24, 2048, 16, 151_936]).mlp(5632).kv(16).tied(),
    family("glm4_moe", mixtures::glm4, [46, 4096, 96, 151_552]).mlp(10_944).kv(8),
    family("glm4v_moe_text", mixtures::glm4v, [46, 4096, 96, 151_424]).mlp(10_944).kv(8),
    family("gpt_oss", mixtures::gpt_oss, [36, 2880, 64, 201_088]).mlp(2880).kv(8).head(64),
    family("llama4_text", mixtures::llama4, [48, 5120, 40, 202_048]).mlp(8192).kv(8).head(128),
    family("minimax_m2", mixtures::minimax_m2, [62, 3072, 48, 200_064]).mlp(1536).kv(8).head(128),
    family("ernie4_5_moe", mixtures::ernie, [28, 2560, 20, 103_424]).mlp(12_288).kv(4).tied(),
    family("hunyuan_v1_moe", mixtures::hunyuan, [32, 4096, 32, 290_943]).mlp(11_008),
    family("deepseek_v2", latent::deepseek_v2, [32, 4096, 32, 102_400]).mlp(11_008).head(128),
    family("deepseek_v3", latent::deepseek_v3, [61, 7168, 128, 129_280]).mlp(18_432).head(128),
    family("deepseek_v32", latent::deepseek_v32, [61, 7168, 128, 129_280]).mlp(18_432).head(128),
    family("kimi_k2", latent::deepseek_v3, [61, 7168, 128, 129_280]).mlp(18_432).head(128),
    family("glm4_moe_lite", latent::glm4_lite, [47, 2048, 20, 154_880]).mlp(10_240).head(192),
    family("glm_moe_dsa", latent::glm5, [78, 6144, 64, 154_880]).mlp(12_288).head(192),
    family("glm5_next_text", hybrids::glm5_next, [45, 4096, 64, 154_880]).mlp(12_288).head(256),
    family("qwen3_next", hybrids::qwen3_next, [48, 2048, 16, 151_936]).mlp(5632).kv(2).head(256),
    family("qwen3_5_text", hybrids::qwen3_5, [32, 4096, 16, 248_320]).mlp(12_288).kv(4).head(256),
    family("qwen3_5_moe_text", hybrids::qwen3_5_moe, [40, 2048, 16, 248_320]).kv(2).head(256),
    family("minimax", hybrids::minimax, [32, 4096, 32, 32_000]).mlp(14_336).kv(8),
    family("nemotron_h", hybrids::nemotron_h, [4, 4096, 32, 131_072]).mlp(21_504).kv(8).head(128).never_tied(),
    family("gpt2", classic::gpt2, [12, 768, 12, 50_257]).tied(),
    family("gpt_bigcode", classic::bigcode, [12, 768, 12, 50_257]).tied(),
    family("gpt_neox", classic::neox, [44, 6144, 64, 50_432]).mlp(24_576),
    family("gptj", classic::gptj, [28, 4096, 16, 50_400]),
    family("opt", classic::opt, [12, 768, 12, 50_272]).mlp(3072).tied(),
    family("bloom", classic::bloom, [2, 64, 8, 250_880]).tied(),
    family("falcon", classic::falcon, [32, 4544, 71, 65_024]).tied(),
    family("mpt", classic::mpt, [24, 2048, 16, 50_368]).tied(),
    family("phi", classic::phi, [24, 2048, 32, 51_200]).mlp(8192),
    family("starcoder2", classic::starcoder2, [30, 3072, 24, 49_152]).mlp(12_288).kv(2).tied(),
];

/// A multimodal model, and the language model that it has unless its config names another.
pub struct Wrapper {
    pub name: &'static str,
    pub language_model: &'static str,
    pub tying: Tying,
}

/// Which of the two `tie_word_embeddings` of a multimodal config counts.
#[derive(Clone, Copy)]
pub enum Tying {
    /// The embeddings are tied if either says so.
    Either,
    /// The outer one, which has this default.
    Outer(bool),
}

const fn wrapper(name: &'static str, language_model: &'static str, tying: Tying) -> Wrapper {
    Wrapper {
        name,
        language_model,
        tying,
    }
}

pub static WRAPPERS: &[Wrapper] = &[
    wrapper("llava", "llama", Tying::Either),
    wrapper("llava_next", "llama", Tying::Either),
    wrapper("llava_next_video", "llama", Tying::Either),
    wrapper("llava_onevision", "qwen2", Tying::Either),
    wrapper("qwen2_vl", "qwen2_vl_text", Tying::Either),
    wrapper("qwen2_5_vl", "qwen2_5_vl_text", Tying::Either),
    wrapper("qwen3_vl", "qwen3_vl_text", Tying::Outer(false)),
    wrapper("qwen3_vl_moe", "qwen3_vl_moe_text", Tying::Outer(false)),
    wrapper("qwen3_5", "qwen3_5_text", Tying::Outer(false)),
    wrapper("qwen3_5_moe", "qwen3_5_moe_text", Tying::Outer(false)),
    wrapper("glm4v", "glm4v_text", Tying::Either),
    wrapper("glm46v", "glm4v_text", Tying::Either),
    wrapper("glm4v_moe", "glm4v_moe_text", Tying::Either),
    wrapper("glm5_next", "glm5_next_text", Tying::Outer(false)),
    wrapper("gemma4", "gemma4_text", Tying::Outer(true)),
    wrapper("gemma4_unified", "gemma4_unified_text", Tying::Outer(true)),
];
