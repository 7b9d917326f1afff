//! The known values of `model_type`, with the defaults that the transformers library gives them.

use shardwright_cost_model::Architecture;

use super::reader::Reader;
use super::{classic, mixtures, modern};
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
    pub heads: u32,
    pub vocab: u32,
    pub mlp_width: Option<u32>,
    pub kv_heads: Option<u32>,
    pub head_dim: Option<u32>,
    pub tied: bool,
}

const fn family(name: &'static str, read: Read, heads: u32, vocab: u32) -> Family {
    Family {
        name,
        read,
        defaults: Defaults {
            heads,
            vocab,
            mlp_width: None,
            kv_heads: None,
            head_dim: None,
            tied: false,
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

    const fn tied(mut self) -> Self {
        self.defaults.tied = true;
        self
    }
}

pub static LLAMA: &Family = &FAMILIES[0];

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("llama", modern::llama, 32, 32_000).mlp(11_008),
    family("mistral", modern::mistral, 32, 32_000).mlp(14_336).kv(8),
    family("ministral", modern::mistral, 32, 32_000).mlp(14_336).kv(8),
    family("granite", modern::llama, 32, 32_000).mlp(11_008),
    family("smollm3", modern::llama, 16, 128_256).mlp(11_008).kv(4).tied(),
    family("phi3", modern::phi3, 32, 32_064).mlp(8192),
    family("qwen2", modern::qwen2, 32, 151_936).mlp(22_016),
    family("qwen3", modern::qwen3, 32, 151_936).mlp(22_016).head(128),
    family("gemma", modern::llama, 16, 256_000).mlp(24_576).kv(16).head(256).tied(),
    family("gemma2", modern::gemma2, 8, 256_000).mlp(9216).kv(4).head(256).tied(),
    family("gemma3", modern::gemma3, 8, 262_208).mlp(9216).kv(4).head(256).tied(),
    family("gemma3_text", modern::gemma3, 8, 262_208).mlp(9216).kv(4).head(256).tied(),
    family("glm", modern::glm, 32, 151_552).mlp(13_696).kv(2).head(128),
    family("glm4", modern::glm4, 32, 151_552).mlp(13_696).kv(2).head(128),
    family("olmo", modern::olmo, 32, 50_304).mlp(11_008),
    family("olmo2", modern::olmo2, 32, 50_304).mlp(11_008),
    family("cohere", modern::cohere, 64, 256_000).mlp(22_528).tied(),
    family("mixtral", mixtures::mixtral, 32, 32_000).mlp(14_336).kv(8),
    family("granitemoe", mixtures::granite, 32, 32_000).mlp(11_008),
    family("olmoe", mixtures::olmoe, 16, 50_304).mlp(2048),
    family("qwen2_moe", mixtures::qwen2, 16, 151_936).mlp(5632),
    family("qwen3_moe", mixtures::qwen3, 32, 151_936).mlp(6144).kv(4),
    family("deepseek_v2", mixtures::deepseek_v2, 32, 102_400).mlp(11_008).head(128),
    family("deepseek_v3", mixtures::deepseek_v3, 128, 129_280).mlp(18_432).head(128),
    family("kimi_k2", mixtures::deepseek_v3, 128, 129_280).mlp(18_432).head(128),
    family("glm4_moe", mixtures::glm4, 96, 151_552).mlp(10_944).kv(8),
    family("gpt_oss", mixtures::gpt_oss, 64, 201_088).mlp(2880).kv(8).head(64),
    family("llama4_text", mixtures::llama4, 40, 202_048).mlp(8192).kv(8).head(128),
    family("gpt2", classic::gpt2, 12, 50_257).tied(),
    family("gpt_bigcode", classic::bigcode, 12, 50_257).tied(),
    family("gpt_neox", classic::neox, 64, 50_432).mlp(24_576),
    family("gptj", classic::gptj, 16, 50_400),
    family("opt", classic::opt, 12, 50_272).mlp(3072).tied(),
    family("bloom", classic::bloom, 8, 250_880).tied(),
    family("falcon", classic::falcon, 71, 65_024).tied(),
    family("mpt", classic::mpt, 16, 50_368).tied(),
    family("phi", classic::phi, 32, 51_200).mlp(8192),
    family("starcoder2", classic::starcoder2, 24, 49_152).mlp(12_288).kv(2).tied(),
];
