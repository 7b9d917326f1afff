//! Text, sizes and suggestions.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use serde_json::json;
use shardwright_input::{
    Error, Fields, SizeError, did_you_mean, parse_count, parse_json, parse_size, parse_toml,
    read_json, read_toml,
};
use shardwright_topology::Bytes;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} should say {cause:?}");
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

    #[test]
    fn strings_survive_the_quoting_of_nan(text in r#"(NaN|-Infinity|\\|"|é| )*"#) {
        let parsed = parse_json(&format!("[{}, NaN, -Infinity]", json!(text)), "text").unwrap();
        prop_assert_eq!(parsed, json!([text, "NaN", "-Infinity"]));
    }

    #[test]
    fn sizes_read_back(size in any::<u64>(), count in any::<u32>()) {
        prop_assert_eq!(parse_size(&size.to_string()), Ok(size));
        prop_assert_eq!(parse_count(&format!("{:e}", f64::from(count))), Ok(count));
        prop_assert_eq!(parse_size(&format!("{count} KiB")), Ok(u64::from(count) << 10));
    }
}

#[test]
fn sizes_take_suffixes() {
    let sizes = [
        "4k", "64MiB", "1.5gib", "10MB", "1e6", "4096.0", "1_000", " 8 B",
    ]
    .map(|text| parse_size(text).unwrap());
    assert_eq!(
        sizes,
        [
            4096,
            64 << 20,
            3 << 29,
            10_000_000,
            1_000_000,
            4096,
            1000,
            8
        ]
    );
    for text in ["", "k", "-1", "4x", "4kk", "nan", "inf", "1,000", "é"] {
        assert_eq!(parse_size(text), Err(SizeError::Malformed), "{text}");
    }
    assert_eq!(parse_size("0.5"), Err(SizeError::Fractional));
    assert_eq!(parse_size("1e30"), Err(SizeError::TooLarge(u64::MAX)));
    assert_eq!(parse_count("4G"), Err(SizeError::TooLarge(u32::MAX.into())));
}

#[test]
fn near_names_are_suggested() {
    let known = ["h100-sxm", "h100-96g-500w", "h200", "a100-80g", "ascend-a3"];
    let guesses =
        ["H100", "h100_sxm", "acsend-a3", "A3", "tpu"].map(|name| did_you_mean(name, &known));
    assert_eq!(
        guesses,
        [
            Some("h100-sxm"),
            Some("h100-sxm"),
            Some("ascend-a3"),
            Some("ascend-a3"),
            None
        ]
    );
}

#[test]
fn files_may_be_utf16_but_not_huge_or_bottomless() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        "\u{feff}{\"é\":\r\n1}"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>(),
    )
    .unwrap();
    assert_eq!(read_json(file.path(), Bytes(100)).unwrap(), json!({"é": 1}));
    assert_refused(read_json(file.path(), Bytes(10)), "larger than 10 B");
    assert_refused(
        parse_json(&"[".repeat(100_000), "deep.json"),
        "recursion limit",
    );
    assert_refused(
        parse_toml(&format!("a = {}", "[".repeat(100_000)), "deep.toml"),
        "deep.toml is not valid TOML",
    );
    assert_refused(parse_toml("a = 1\nb = ", "cut.toml"), "at line 2");
}

#[test]
fn another_encoding_is_refused_in_a_name_and_harmless_in_a_comment() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        let value = read_toml(file.path(), Bytes(100))?;
        Ok(Fields::new(&value, "cluster.toml")?
            .text("name")?
            .map(str::to_owned))
    };
    assert_refused(
        read(b"name = 'm\xfcller'"),
        "\"m?ller\" is in an encoding other than UTF-8",
    );
    assert_eq!(
        read(b"# gr\xfc\xdfe\nname = 'ours'").unwrap().unwrap(),
        "ours"
    );
    // A file may really hold the replacement character.
    assert_eq!(
        read("name = '\u{fffd}'".as_bytes()).unwrap().unwrap(),
        "\u{fffd}"
    );
}
