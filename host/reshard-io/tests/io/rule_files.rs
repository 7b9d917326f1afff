//! Rules that users write.

use serde_json::json;
use shardwright_reshard_io::Rules;

use crate::support::*;

#[test]
fn a_file_adds_and_overrides_rules_however_it_was_saved() {
    let text = "[[rule]]\nmatch = 'attn.wqkv'\nsplit = 'Column'\nheads = ['query', 2.0, 'kv']\n\
        [[rule]]\nmatch = ['mlp.up_proj']\nsplit = 'row'\n\
        [[rule]]\nmatch = 'vision.**'\nsplit = 'copy'\nstage = 'last'\n";
    let (qkv, up, vision) = (
        "layers.0.attn.wqkv.weight",
        "layers.1.mlp.up_proj.weight",
        "vision.layers.0.mlp.up_proj.weight",
    );
    let source = model(
        config("ours", json!({"num_hidden_layers": 2})),
        &[(qkv, &[8, 4]), (up, &[4, 4]), (vision, &[2, 2])],
    );
    for text in [
        text.to_owned(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")),
    ] {
        let path = source.path().join("rules.toml");
        std::fs::write(&path, text).unwrap();
        let mut options = degrees("tp 2");
        options.rules.add_file(&path).unwrap();
        let two = reshard(&source, &options).unwrap();
        assert_shards(&two, qkv, 0, &[[0, 1, 4, 6], [2, 3, 5, 7]]);
        assert_shards(&two, up, 1, &[[0, 1], [2, 3]]);
        assert_shards(&two, vision, 0, &[[0, 1]; 2]);
        options.pp = Some(2);
        assert_eq!(
            holders(&reshard(&source, &options).unwrap(), vision),
            [2, 3]
        );
    }
}

#[test]
fn mistakes_are_named() {
    for (body, words) in [
        ("match = 'a'\nsplt = 'row'", "did you mean \"split\""),
        ("match = 'a'\nsplit = 'colum'", "did you mean \"column\""),
        ("match = 'a'", "split is missing"),
        ("match = 'a'\nstage = 'last'\ndim = 1", "split is missing"),
        ("split = 'row'", "match is missing"),
        ("match = 'a.*_proj'\nsplit = 'row'", "whole name components"),
        ("match = 'a'\nsplit = 'row'\nheads = [0]", "above 0"),
        (
            "match = 'a'\nsplit = 'row'\nheads = [2]\nparts = 2",
            "not both",
        ),
        ("match = 'a'\nsplit = 'row'\nparts = 9", "1 to 8 parts"),
        ("match = 'a'\nsplit = 'copy'\ndim = 1", "takes no dim"),
    ] {
        refused(
            Rules::default().add_toml(&format!("[[rule]]\n{body}"), "mine.toml"),
            &["mine.toml", "rule[0]", words],
        );
    }
    refused(
        Rules::default().add_toml("version = 2", "mine.toml"),
        &["version 2", "version 1"],
    );
}
