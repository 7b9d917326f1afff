//! OLMo, and EXAONE 4, which like the later OLMo has its norms after each block.

use super::prelude::*;

const OLMO2: Family = family("olmo2", olmo2, POST_NORM_MODULES)
    .vocab(50_304)
    .mlp(11_008);

#[rustfmt::skip]
pub static FAMILIES: &[Family] = &[
    family("olmo", olmo, &[EMBEDDING, layers("layers.*", &[ATTENTION, DENSE_MLP])]).vocab(50_304).mlp(11_008),
    OLMO2,
    OLMO2.relative("olmo3").read_by(olmo3),
    family("olmoe", olmoe, &decoder(&[NORMS, ATTENTION, mlp::MIXTURE]))
        .layers(16).hidden(2048).heads(16).vocab(50_304).mlp(2048),
    family("exaone4", exaone4, POST_NORM_MODULES).vocab(102_400).mlp(16_384).kv_heads(32),
];

const POST_NORM_MODULES: &[Module] = &decoder(&[
    ATTENTION,
    MLP_NORM,
    DENSE_MLP,
    norm("post_feedforward_layernorm"),
]);

/// Its norms have no weights.
fn olmo(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = read::llama(config)?;
    model.norms_per_layer = 0;
    model.outer_norms = 0;
    model.layer_norm = true;
    Ok(model)
}

fn olmo2(config: &mut Reader) -> Result<Architecture, Error> {
    read::with_qk_norm(config, QkNorm::PerHead)
}

fn olmo3(config: &mut Reader) -> Result<Architecture, Error> {
    olmo2(config).and_then(|model| read::mostly_windowed(config, model))
}

fn olmoe(config: &mut Reader) -> Result<Architecture, Error> {
    let model = olmo2(config)?;
    routed::everywhere(
        config,
        model,
        Usual {
            experts: 64,
            top_k: 8,
        },
    )
}

fn exaone4(config: &mut Reader) -> Result<Architecture, Error> {
    let mut model = config.sizes()?;
    model.qk_norm = QkNorm::Shared;
    read::mostly_windowed(config, model)
}
