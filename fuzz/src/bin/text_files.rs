//! Every parser of text that users write gives a value or an error.
#![no_main]

use shardwright_config_io::input::{parse_count, parse_size};
use shardwright_config_io::{
    ClusterConfig, ModelConfig, RankTable, SavedLayout, format_profile, parse_profile, parse_runs,
};
use shardwright_det_runtime::Launch;
use shardwright_fuzz::shown;
use shardwright_reshard_io::Rules;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = &*String::from_utf8_lossy(bytes);
    shown(parse_size(text));
    shown(parse_count(text));
    shown(ModelConfig::parse(text, "config"));
    shown(ClusterConfig::parse(text, "cluster"));
    if let Some(written) =
        shown(RankTable::parse(text, "rank table")).and_then(|table| shown(table.to_json()))
    {
        RankTable::parse(&written, "written rank table").unwrap();
    }
    shown(Rules::default().add_toml(text, "rules"));
    if let Some(profile) = shown(parse_profile(text, "profile")) {
        parse_profile(&format_profile(&profile), "written profile").unwrap();
    }
    if let Some(saved) = shown(SavedLayout::parse(text, "layout")) {
        SavedLayout::parse(&saved.to_json(), "written layout").unwrap();
    }
    for row in shown(parse_runs(text, "runs")).unwrap_or_default() {
        let estimate = shown(row.run).and_then(|run| shown(run.planner.estimate(&run.layout)));
        assert!(estimate.is_none_or(|estimate| !estimate.time.total().0.is_nan()));
    }
    let variable = |name: &str| {
        text.lines()
            .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    };
    shown(Launch::from_variables(variable));
});
