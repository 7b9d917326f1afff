//! Values that are damaged, missing or would overflow.

use super::*;

#[test]
fn a_flipped_bit_in_any_record_is_found() {
    // Large enough to be read in several parts, and cut so that they interleave.
    let source = model(json!(null), &[("a", &[600, 400]), ("b", &[3])]);
    let sound = exported(&source, Trainer::Dcp).unwrap();
    let data = sound.path().join("__0_0.distcp");
    let bytes = fs::read(&data).unwrap();
    let start = bytes
        .windows(64)
        .position(|window| window == numbered(16))
        .unwrap();
    for words in ["", "fsdp 7"] {
        split(&sound, words);
    }
    for offset in [0, 400_001, 959_999] {
        edit(&data, |bytes| bytes[start + offset] ^= 4);
        let damaged = Checkpoint::open(&sound).unwrap();
        refused(
            damaged.load("a", Dtype::U32, &mut vec![0; 960_000]),
            &["checksum"],
        );
        refused(
            Checkpoint::open(&sound).unwrap().sha256(|_| {}),
            &["checksum"],
        );
        refused(
            exported(&sound, Trainer::Dcp),
            &["__0_0.distcp", "checksum"],
        );
        let mut options = degrees("fsdp 7");
        refused(reshard(&sound, &options), &["checksum"]);
        options.processes = shardwright_reshard_io::Processes::new(0, 1).ok();
        refused(reshard(&sound, &options), &["checksum"]);
        fs::write(&data, &bytes).unwrap();
    }
}

fn rounded(folder: &TempDir, dtype: Dtype) -> Checkpoint {
    let mut selection = Selection::default();
    selection.dtype = Some(dtype);
    Checkpoint::open(folder)
        .unwrap()
        .selected(&selection)
        .unwrap()
}

#[test]
fn rounding_refuses_to_overflow() {
    for (value, dtype, fits) in [
        (65519.0, Dtype::F16, true),
        (-65520.0, Dtype::F16, false),
        (f32::INFINITY, Dtype::F16, true),
        (f32::MAX, Dtype::Bf16, false),
    ] {
        let folder = TempDir::new().unwrap();
        let path = folder.path().join("model.safetensors");
        raw_file(
            &path,
            r#"{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}"#,
            &value.to_le_bytes(),
        );
        match written(&rounded(&folder, dtype)) {
            Ok(_) => assert!(fits, "{value}"),
            failed => refused(
                failed.inspect_err(|_| assert!(!fits)),
                &["\"w\"", "infinite"],
            ),
        }
    }
}

#[test]
fn rounding_spares_all_that_a_quantiser_keeps_and_sets_every_type_in_the_config() {
    let mut stated = json!({"torch_dtype": "float32", "text_config": {"dtype": "float32"}});
    stated["quantization_config"] = json!({"dtype": "int4"});
    let folder = model(stated, &[("w", &[1])]);
    let floats = [
        "a.weight",
        "a.weight.absmax",
        "a.weight.nested_quant_map",
        "b.SCB",
        "b.bias",
        "b.new",
        "c.weight",
    ];
    let mut tensors = Vec::from_iter(floats.map(|name| (name, Dtype::F32, &[2u64][..])));
    tensors.push(("b.weight", Dtype::I8, &[2]));
    save(&tensor_files(&folder)[0], &tensors);
    let narrow = rounded(&folder, Dtype::Bf16);
    let changed = narrow
        .tensors()
        .filter(|tensor| tensor.dtype() == Dtype::Bf16);
    assert_eq!(
        Vec::from_iter(changed.map(TensorInfo::name)),
        ["b.bias", "c.weight"]
    );
    let text = fs::read_to_string(written(&narrow).unwrap().path().join("config.json")).unwrap();
    assert_eq!(
        [
            text.matches("bfloat16").count(),
            text.matches("int4").count()
        ],
        [2, 1]
    );
}

#[test]
fn a_quantised_model_needs_every_part_of_every_weight() {
    let plain = Checkpoint::open(fixture("hf-tiny-llama")).unwrap();
    let module = "model.layers.1.mlp.up_proj.";
    let forms: [&[(&str, Dtype)]; 2] = [
        &[("weight", Dtype::I8), ("weight_scale_inv", Dtype::F32)],
        &[
            ("qweight", Dtype::I32),
            ("qzeros", Dtype::I32),
            ("scales", Dtype::F16),
        ],
    ];
    for (parts, lost) in forms
        .into_iter()
        .flat_map(|parts| (0..=parts.len()).map(move |lost| (parts, lost)))
    {
        let mut stated: serde_json::Value =
            serde_json::from_slice(&fs::read(fixture("hf-tiny-llama/config.json")).unwrap())
                .unwrap();
        stated["quantization_config"] = json!({});
        let folder = model(stated, &[("w", &[1])]);
        let others = plain
            .tensors()
            .filter(|tensor| !tensor.name().starts_with(module));
        let mut tensors =
            Vec::from_iter(others.map(|tensor| (tensor.name(), tensor.dtype(), tensor.shape())));
        let own = Vec::from_iter(
            parts
                .iter()
                .map(|(name, dtype)| (format!("{module}{name}"), *dtype)),
        );
        let kept = own.iter().enumerate().filter(|(index, _)| *index != lost);
        tensors.extend(kept.map(|(_, (name, dtype))| (name.as_str(), *dtype, &[88u64, 64][..])));
        save(&tensor_files(&folder)[0], &tensors);
        match Checkpoint::open(&folder).unwrap().as_hf() {
            found if lost == parts.len() => drop(found.unwrap()),
            found => refused(found, &["missing", module]),
        }
    }
}
