//! LLaVA, and the multimodal models that are laid out like it.

use super::prelude::*;

pub const LLAVA: Wrapper = Wrapper {
    body: renamed("language_model.model", "model.language_model"),
    head: renamed("language_model", ""),
    towers: &[
        renamed("vision_tower", "model.vision_tower"),
        // Published files have one more level, which CLIP and SigLIP have since lost.
        renamed("vision_tower.vision_model", "model.vision_tower"),
        renamed("multi_modal_projector", "model.multi_modal_projector"),
        renamed("image_newline", "model.image_newline"),
    ],
    ..wrapper("llava", "llama", Tying::Either)
};

#[rustfmt::skip]
pub static WRAPPERS: &[Wrapper] = &[
    LLAVA,
    Wrapper { name: "llava_next", ..LLAVA },
    Wrapper { name: "llava_next_video", ..LLAVA },
    Wrapper { name: "llava_onevision", language_model: "qwen2", ..LLAVA },
    Wrapper { name: "vipllava", ..LLAVA },
    // Mistral Small has a head of its own, though its config does not say so and transformers would tie it.
    Wrapper { name: "mistral3", language_model: "mistral", tying: Tying::Outer(false), ..LLAVA },
    Wrapper { name: "aya_vision", language_model: "cohere2", tying: Tying::Outer(true), ..LLAVA },
];
