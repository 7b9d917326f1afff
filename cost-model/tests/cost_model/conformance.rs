//! Every case of the stored vectors.

use std::path::Path;

use serde_json::Value;
use shardwright_cost_model::volume::{Layer, LayerSpec, Part, VolumeError};
use shardwright_cost_model::{ContextExchange, Zero};
use shardwright_topology::{Bytes, Elements};

fn layer(input: &Value) -> Result<Layer, VolumeError> {
    let whole = |value: &Value| value.as_u64().unwrap();
    let count = |key: &str| u32::try_from(whole(&input[key])).unwrap();
    let part = |i: usize| Part {
        parameters: Elements(whole(&input["params"][i])),
        stored_across: whole(&input["kept"][i]) as u32,
    };
    let zero = |i: usize| match whole(&input["zero"][i]) {
        2 => Zero::Optimizer,
        3 => Zero::Gradients,
        _ => Zero::Off,
    };
    let mut s = LayerSpec::dense(count("h"), count("f"), count("heads"), count("s"));
    s.cp_exchange = ContextExchange::from_reference_name(input["cp_algo"].as_str().unwrap())?;
    [s.dp, s.tp, s.cp, s.pp, s.ep, s.etp, s.edp] =
        ["dp", "tp", "cp", "pp", "ep", "etp", "edp"].map(count);
    [s.per_server, s.micro_batch, s.micro_batches] = ["node", "b", "m"].map(count);
    [s.kv_heads, s.head_dim, s.rope_dim, s.expert_width] =
        ["kv_heads", "dh", "dr", "f_exp"].map(count);
    [s.experts, s.top_k, s.shared_experts] = ["experts", "top_k", "shared"].map(count);
    [s.tp_collectives, s.attention_matrices, s.mlp_matrices] =
        ["n_gather", "n_att", "n_ff"].map(count);
    [s.parameter_width, s.gradient_width, s.activation_width] =
        ["bytes_p", "bytes_g", "bytes_a"].map(|key| Bytes(whole(&input[key])));
    [s.gathers, s.reduces] = ["gathers", "reduces"].map(|key| input[key].as_f64().unwrap());
    [s.dense, s.routed, s.shared] = [0, 1, 2].map(part);
    [s.dense_zero, s.expert_zero] = [0, 1].map(zero);
    s.latent = input["mla"] == true;
    s.keeps_gathered = input["selective"] == false || input["keep_gather"] == true;
    let tokens = input["tokens"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|count| count.as_f64().unwrap());
    Layer::new(s)?.with_routing(&tokens.collect::<Vec<_>>())
}

fn compare(layer: &Layer, case: &Value) {
    let (buffers, wire, micro_batches) = (
        layer.buffers(),
        layer.wire(),
        case["in"]["m"].as_f64().unwrap(),
    );
    let terms = [
        ("/out/dp_dense", buffers.dp_dense.0),
        ("/out/dp_exp", buffers.dp_experts.0),
        ("/out/tp_att", buffers.tp_attention.0),
        ("/out/tp_ff", buffers.tp_mlp.0),
        ("/out/cp_att", buffers.cp_attention.0),
        ("/out/cp_ff", buffers.cp_mlp.0),
        ("/out/cp_buffer", buffers.cp_blocks.0),
        ("/out/ep", wire.ep.0 / 2.0),
        ("/out/fsdp", wire.dp.0 / micro_batches),
        ("/out/fsdp_reduce", wire.dp_replicas.0 / micro_batches),
        ("/wire/tp", wire.tp.0),
        ("/wire/ep", wire.ep.0),
        ("/wire/cp_ring", wire.cp_ring.0),
        ("/wire/cp_ulysses", wire.cp_ulysses.0),
    ];
    for (term, ours) in terms {
        let expected = case.pointer(term).and_then(Value::as_f64).unwrap();
        assert!(
            (ours - expected).abs() <= 1e-12 * expected,
            "{term} is {ours} in {case}"
        );
    }
}

#[test]
fn conformance_cost_model() {
    let folder = std::env::var("SHARDWRIGHT_VECTORS")
        .unwrap_or(format!("{}/tests/vectors", env!("CARGO_MANIFEST_DIR")));
    let text = std::fs::read_to_string(Path::new(&folder).join("cost_model.json")).unwrap();
    let cases = serde_json::from_str::<Value>(&text).unwrap()["cases"].take();
    assert!(cases.get(0).is_some());
    for case in cases.as_array().unwrap() {
        let refusal = match layer(&case["in"]) {
            Ok(layer) => {
                compare(&layer, case);
                continue;
            }
            Err(VolumeError::UnknownCpExchange) => "unknown_cp_algo",
            Err(VolumeError::ExpertsNotDivisible { .. }) => "experts_not_divisible",
            Err(VolumeError::RoutingLength { .. }) => "tokens_len",
            Err(other) => panic!("{other} in {case}"),
        };
        assert_eq!(case["error"], refusal, "{case}");
    }
}

#[test]
fn volumes_refuse_what_would_divide_by_zero_or_give_nan() {
    let spec = LayerSpec::dense(64, 256, 4, 128);
    assert!(matches!(
        Layer::new(crate::changed(spec, |s| s.etp = 0)),
        Err(VolumeError::Zero { what: "etp", .. })
    ));
    assert!(Layer::new(crate::changed(spec, |s| s.reduces = f64::NAN)).is_err());
    assert!(Layer::new(spec).unwrap().with_routing(&[-1.0]).is_err());
}
