//! Model configs. The counts are those of building each model with the transformers library.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use shardwright_cost_model::Window;
use shardwright_families::{Error, ModelConfig, Shapes};

#[track_caller]
fn assert_refused(result: Result<ModelConfig, Error>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} should say {cause:?}");
}

fn parse(config: &Value) -> Result<ModelConfig, Error> {
    ModelConfig::parse(&config.to_string(), "config.json")
}

fn config(
    family: &str,
    [layers, hidden, heads, kv_heads, width, vocab]: [u32; 6],
    more: Value,
) -> Value {
    let mut config = json!({
        "model_type": family, "num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "intermediate_size": width, "vocab_size": vocab,
    });
    config
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    config
}

fn llama(more: Value) -> Value {
    config("llama", [32, 4096, 32, 8, 14_336, 128_256], more)
}

#[test]
fn released_models_have_their_parameter_counts() {
    let gemma3 = json!({"num_hidden_layers": 62, "hidden_size": 5376, "num_attention_heads": 32,
        "num_key_value_heads": 16, "intermediate_size": 21_504, "head_dim": 128});
    let glm = json!({"attention_bias": true, "head_dim": 128, "n_routed_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408});
    let models: [(u64, Value); 15] = [
        (8_030_261_248, llama(json!({}))),
        (
            3_821_079_552,
            config("phi3", [32, 3072, 32, 32, 8192, 32_064], json!({})),
        ),
        (
            7_615_616_512,
            config("qwen2", [28, 3584, 28, 4, 18_944, 152_064], json!({})),
        ),
        (
            32_762_123_264,
            config("qwen3", [64, 5120, 64, 8, 25_600, 151_936], json!({})),
        ),
        (
            30_532_122_624,
            config(
                "qwen3_moe",
                [48, 2048, 32, 4, 6144, 151_936],
                json!({"head_dim": 128}),
            ),
        ),
        (
            46_702_792_704,
            config("mixtral", [32, 4096, 32, 8, 14_336, 32_000], json!({})),
        ),
        (
            671_026_404_352,
            config(
                "deepseek_v3",
                [61, 7168, 128, 128, 18_432, 129_280],
                json!({}),
            ),
        ),
        (
            106_852_245_504,
            config("glm4_moe", [46, 4096, 96, 8, 10_944, 151_552], glm),
        ),
        (
            20_914_757_184,
            config(
                "gpt_oss",
                [24, 2880, 64, 8, 2880, 201_088],
                json!({"num_local_experts": 32}),
            ),
        ),
        (
            9_241_705_984,
            config("gemma2", [42, 3584, 16, 8, 14_336, 256_000], json!({})),
        ),
        (
            27_009_346_304,
            json!({"model_type": "gemma3", "text_config": gemma3}),
        ),
        (
            2_775_864_320,
            config("gpt_neox", [32, 2560, 32, 32, 10_240, 50_432], json!({})),
        ),
        (
            12_853_473_280,
            config("opt", [40, 5120, 40, 40, 20_480, 50_272], json!({})),
        ),
        (
            6_921_720_704,
            config("falcon", [32, 4544, 71, 71, 18_176, 65_024], json!({})),
        ),
        (
            124_439_808,
            json!({"architectures": ["GPT2LMHeadModel"], "n_embd": 768, "n_layer": 12, "n_inner": null}),
        ),
    ];
    for (count, config) in models {
        assert_eq!(
            parse(&config).unwrap().model().parameters().0,
            count,
            "{config}"
        );
    }
}

#[test]
fn spelling_does_not_matter() {
    let typed = "\u{feff}{\r\n\"vocab_size\": 1.28256e5, \"hidden_size\": 4096.0, \"model_type\": \"llama\", \
        \"head_dim\": null,\r\n\
        \"limit\": [0.0, Infinity], \"eps\": NaN, \"num_hidden_layers\": \"32\", \"num_attention_heads\": 32,\r\n\
        \"num_key_value_heads\": 8, \"intermediate_size\": 14336, \"tie_word_embeddings\": null}\r\n";
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), typed).unwrap();
    assert_eq!(
        ModelConfig::read(folder.path()).unwrap(),
        parse(&llama(json!({}))).unwrap()
    );
}

#[test]
fn windows_blocks_and_dense_layers_are_read() {
    let shape = |family, more| {
        *parse(&config(family, [12, 512, 8, 4, 1024, 1000], more))
            .unwrap()
            .model()
            .architecture()
    };
    assert_eq!(
        shape("mistral", json!({})).window,
        Some(Window {
            tokens: 4096,
            layers: 12
        })
    );
    assert_eq!(
        shape("mistral", json!({"sliding_window": null})).window,
        None
    );
    assert_eq!(shape("qwen2", json!({"sliding_window": 64})).window, None);
    assert_eq!(
        shape("gemma3_text", json!({"sliding_window": 64})).window,
        Some(Window {
            tokens: 64,
            layers: 10
        })
    );
    assert_eq!(
        shape("gpt_oss", json!({"layer_types": ["sliding_attention"]})).window,
        Some(Window {
            tokens: 128,
            layers: 1
        })
    );
    assert_eq!(
        shape(
            "llama",
            json!({"quantization_config": {"weight_block_size": [128, 64]}})
        )
        .fp8_block,
        Some([128, 64])
    );
    assert_eq!(
        shape("deepseek_v2", json!({"q_lora_rank": null}))
            .latent
            .unwrap()
            .q_rank,
        None
    );
    let experts = shape(
        "qwen3_moe",
        json!({"decoder_sparse_step": 2, "mlp_only_layers": [1]}),
    )
    .experts
    .unwrap();
    assert_eq!(
        (experts.leading_dense_layers, experts.other_dense_layers),
        (3, 4)
    );
}

#[test]
fn nothing_is_guessed_quietly() {
    assert_refused(
        parse(&llama(json!({"model_type": "mamba"}))),
        "unknown architecture: model_type is \"mamba\"",
    );
    assert_refused(
        parse(&llama(json!({"model_type": "lama"}))),
        "did you mean \"llama\"",
    );
    assert_refused(
        parse(&llama(json!({"model_type": null}))),
        "model_type is missing",
    );
    assert_refused(
        parse(&llama(json!({"hidden_size": null}))),
        "config.json: hidden_size is missing",
    );
    assert_refused(
        parse(&llama(json!({"hidden_size": 4096.5}))),
        "hidden_size is 4096.5",
    );
    assert_refused(parse(&llama(json!({"vocab_size": -1}))), "vocab_size is -1");
    assert_refused(
        parse(&llama(json!({"num_attention_heads": 0}))),
        "attention heads is 0",
    );
    assert_refused(
        parse(&llama(json!({"num_attention_heads": 24}))),
        "24 attention heads do not divide",
    );
    assert_refused(
        parse(&llama(
            json!({"model_type": "mixtral", "num_hidden_layers": 4e9}),
        )),
        "layers is 4000000000",
    );
    assert_refused(parse(&json!([1])), "expected an object");
    assert_refused(
        ModelConfig::parse("{\"a\": 1", "cut.json"),
        "cut.json is not valid JSON",
    );
    let warnings = |more| parse(&llama(more)).unwrap().warnings().join("\n");
    assert_eq!(warnings(json!({})), "");
    assert!(warnings(json!({"vocab_size": null})).contains("no vocab_size; using 32000"));
    assert!(warnings(json!({"num_experts": 8})).contains("mentions 8 experts"));
}

#[test]
fn a_multimodal_config_gives_its_language_model() {
    let count = |config: Value| parse(&config).unwrap().model().parameters().0;
    let llava = json!({"model_type": "llava", "text_config": {"model_type": "llama", "vocab_size": 32_064}});
    assert_eq!(count(llava), 6_738_939_904);
    let text = config(
        "qwen3_vl_moe_text",
        [94, 4096, 64, 4, 12_288, 151_936],
        json!({"head_dim": 128, "moe_intermediate_size": 1536, "num_experts": 128, "num_experts_per_tok": 8}),
    );
    assert_eq!(
        count(json!({"model_type": "qwen3_vl_moe", "text_config": text})),
        235_093_634_560
    );
    // Older configs have the language model's sizes at the top.
    let flat = config("qwen2_5_vl", [28, 3584, 28, 4, 18_944, 152_064], json!({}));
    assert_eq!(count(flat), 7_615_616_512);
}

#[test]
fn a_hint_is_for_a_slip_and_never_for_another_architecture() {
    let hint = |name: &str| {
        let error = parse(&llama(json!({"model_type": name})))
            .unwrap_err()
            .to_string();
        Some(
            error
                .split_once("did you mean \"")?
                .1
                .split_once('"')?
                .0
                .to_owned(),
        )
    };
    for (slip, meant) in [
        ("qewn3", "qwen3"),
        ("gpt-oss", "gpt_oss"),
        ("deepseek_v3.2", "deepseek_v32"),
        ("gema4", "gemma4"),
    ] {
        assert_eq!(hint(slip).as_deref(), Some(meant));
    }
    for other in [
        "deepseek_v5",
        "gemma3x",
        "gpt_neo",
        "mllama",
        "llada",
        "mistral4",
        "qwen4",
        "xglm",
        "qwen",
        "nemotron",
        "deepseek_v23",
    ] {
        assert_eq!(hint(other), None, "{other}");
    }
}

#[test]
fn lists_of_layer_kinds_are_checked() {
    let short = json!({"model_type": "qwen3_next", "layer_types": ["linear_attention"]});
    assert_refused(
        parse(&llama(short)),
        "layer_types lists 1 layers, but the model has 32",
    );
    let odd = json!({"model_type": "nemotron_h", "hybrid_override_pattern": "M-X"});
    assert_refused(parse(&llama(odd)), "hybrid_override_pattern has 'X'");
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn each_saved_name_comes_back_from_its_live_one(
        family in prop::sample::select(Vec::from_iter(ModelConfig::model_types())),
        layers in 1..6u32,
        experts in 8..13u32,
        is_tied: bool,
    ) {
        let more = json!({
            "head_dim": 8, "num_local_experts": experts, "num_experts_per_tok": 2, "tie_word_embeddings": is_tied,
            "hybrid_override_pattern": "ME*-M"[..layers as usize], "num_layers": layers,
        });
        let config = parse(&config(family, [layers, 32, 4, 2, 48, 100], more)).unwrap();
        let (names, live) = (config.live_names(), config.live_tensors().unwrap());
        let saved = config.parted_tensors().unwrap();
        for name in saved.keys() {
            let whole = names.whole_of(name).unwrap().unwrap();
            let parts = names.parts_of(&whole.name).unwrap().unwrap();
            let expert = whole.expert.unwrap_or(0).to_string();
            prop_assert_eq!(&parts.names[whole.part].replace('*', &expert), name);
        }
        let elements = |tensors: &Shapes| tensors.values().map(|shape| shape.iter().product::<u64>()).sum::<u64>();
        prop_assert_eq!(elements(&live), elements(&saved));
    }
}
