//! Comparing checkpoints, by bits and within a tolerance.

use serde_json::Value;
use shardwright_reshard_io::{
    Checkpoint, Comparison, DiffOptions, Difference, Dtype, TensorFileWriter, TensorInfo, Tolerance,
};
use tempfile::TempDir;

use crate::support::*;

/// Vectors in f32, or cut off to bf16.
fn floats(dtype: Dtype, tensors: &[(&str, &[f32])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let infos = tensors
        .iter()
        .map(|(name, values)| TensorInfo::new(name, dtype, &[values.len() as u64]).unwrap());
    let mut writer =
        TensorFileWriter::create(folder.path().join("model.safetensors"), infos).unwrap();
    let dropped = if dtype == Dtype::Bf16 { 2 } else { 0 };
    for (name, values) in tensors {
        let bytes = values
            .iter()
            .flat_map(|value| value.to_le_bytes().into_iter().skip(dropped));
        writer.append(name, &Vec::from_iter(bytes)).unwrap();
    }
    writer.finish().unwrap();
    folder
}

fn compare(first: &TempDir, second: &TempDir, tolerance: Option<(f64, f64)>) -> Comparison {
    let mut options = DiffOptions::default();
    options.tolerance =
        tolerance.map(|(absolute, relative)| Tolerance::new(absolute, relative).unwrap());
    let [first, second] = [first, second].map(|folder| Checkpoint::open(folder).unwrap());
    first.diff_with(&second, &options, |_| {}).unwrap()
}

fn different(found: &Comparison) -> Vec<&str> {
    found
        .differences
        .iter()
        .map(|pair| pair.0.tensor())
        .collect()
}

#[test]
fn the_worst_tensors_come_first_and_a_tolerance_excuses_the_others() {
    let first = floats(
        Dtype::F32,
        &[
            ("a", &[1.25, 8.0]),
            ("b", &[102.0]),
            ("c", &[-0.0]),
            ("z", &[0.0]),
        ],
    );
    let second = floats(
        Dtype::F32,
        &[("a", &[1.0, 8.5]), ("b", &[100.0]), ("c", &[0.0])],
    );
    let exact = compare(&first, &second, None);
    assert_eq!(different(&exact), ["z", "b", "a", "c"]);
    let gap = exact.differences[2].1.unwrap();
    assert_eq!((gap.max_abs, gap.max_rel), (0.5, 0.25));
    assert_eq!(
        different(&compare(&first, &second, Some((0.5, 0.0)))),
        ["z", "b"]
    );

    let relative = compare(&first, &second, Some((0.0, 0.1)));
    assert_eq!(different(&relative), ["z", "a"]);
    assert!(
        matches!(&relative.differences[1].0, Difference::Values(_, values) if values.elements == 1)
    );
    let tolerated = relative.tolerated.iter().map(|pair| pair.0.name());
    assert_eq!(Vec::from_iter(tolerated), ["b", "c"]);
}

#[test]
fn types_are_compared_by_value_across_chunks() {
    let mut values = vec![1.5; 200_000];
    values[150_000] = 1.0 + 1.0 / 1024.0;
    let wide = floats(Dtype::F32, &[("w", &values)]);
    let narrow = split(floats(Dtype::Bf16, &[("w", &values)]), "fsdp 3");
    let exact = compare(&wide, &narrow, None);
    assert!(
        matches!(exact.differences[..], [(Difference::Description(..), Some(gap))] if gap.max_abs == 1.0 / 1024.0)
    );
    let strict = compare(&narrow, &wide, Some((0.0, 0.0)));
    assert!(
        matches!(&strict.differences[..], [(Difference::Values(_, values), _)] if values.index == [150_000])
    );
    assert_eq!(compare(&wide, &narrow, Some((1e-3, 0.0))).differences, []);
}

#[test]
fn no_tolerance_hides_a_nan_or_an_infinity() {
    let (nan, inf) = (f32::NAN, f32::INFINITY);
    let first = floats(
        Dtype::F32,
        &[("both", &[nan, inf]), ("inf", &[1.0]), ("nan", &[nan])],
    );
    let second = floats(
        Dtype::Bf16,
        &[("both", &[-nan, inf]), ("inf", &[inf]), ("nan", &[1.0])],
    );
    assert_eq!(
        different(&compare(&first, &second, Some((1e300, 1e300)))),
        ["inf", "nan"]
    );
    refused(Tolerance::new(-1.0, 0.0), &["absolute", "-1"]);
    refused(Tolerance::new(0.0, f64::NAN), &["relative"]);
}

#[test]
fn diff_finds_the_first_element_in_any_chunk() {
    let first = model(
        Value::Null,
        &[("big", &[300, 500]), ("gone", &[1]), ("shape", &[2, 3])],
    );
    let second = model(
        Value::Null,
        &[("big", &[300, 500]), ("new", &[1]), ("shape", &[3, 2])],
    );
    for (old, new) in [(140_003u32, 140_000u32), (149_999, 150_009)] {
        let with_next = |value: u32| [value.to_le_bytes(), (old + 1).to_le_bytes()].concat();
        replace(&tensor_files(&second)[0], &with_next(old), &with_next(new));
    }
    let second = split(&second, "fsdp 7");
    let differences = Checkpoint::open(&first)
        .unwrap()
        .diff(&Checkpoint::open(&second).unwrap(), |_| {})
        .unwrap();
    let [
        (Difference::OnlyInFirst(_), _),
        (Difference::OnlyInSecond(_), _),
        (Difference::Description(..), _),
        (Difference::Values(_, values), _),
    ] = &differences.differences[..]
    else {
        panic!("{differences:?}");
    };
    assert_eq!(
        (
            &values.index[..],
            values.first.as_str(),
            values.second.as_str()
        ),
        (&[280, 2][..], "140003", "140000")
    );
    assert_eq!(
        (values.ulps, values.max_ulps, values.elements),
        (Some(3), Some(10), 2)
    );
}
