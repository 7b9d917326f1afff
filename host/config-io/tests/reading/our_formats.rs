//! Cluster files and profiles. The samples must open in every later version.

use shardwright_config_io::{ClusterConfig, format_profile, parse_profile};
use shardwright_cost_model::{Constant, Framework, Profile};
use shardwright_topology::{Preset, Wiring};

use crate::assert_refused;

const CLUSTER: &str = include_str!("../samples/cluster-v1.toml");
const PROFILE: &str = include_str!("../samples/profile-v1.toml");

#[test]
fn the_stored_cluster_file_opens() {
    let config = ClusterConfig::parse(CLUSTER, "sample").unwrap();
    let (device, machine) = (config.cluster().device(), config.cluster().machine());
    assert_eq!(
        (config.name(), config.cluster().devices()),
        ("stored", Some(24))
    );
    assert_eq!(
        (
            device.memory().gib(),
            device.peak_fp8().unwrap().tflops(),
            device.matmul_efficiency()
        ),
        (48.0, 733.0, 0.7)
    );
    assert!(machine.levels().bounds().eq([Some(4), None]));
    let [inside, network] = machine.links() else {
        panic!("two levels")
    };
    assert_eq!(
        (inside.wiring(), inside.efficiency(), inside.latency().0),
        (Wiring::FullMesh, 0.75, 3e-6)
    );
    assert_eq!(
        (
            network.bandwidth().gb_per_s(),
            machine.host_link().unwrap().overlap()
        ),
        (6.25, 0.5)
    );
    let retyped = format!(
        "\u{feff}{}",
        CLUSTER
            .replace('\n', "\r\n")
            .replace("size = 4", "size = 4.0")
            .replace("= 24", "= 2.4e1")
    );
    assert_eq!(ClusterConfig::parse(&retyped, "sample").unwrap(), config);
}

#[test]
fn a_base_supplies_what_is_left_out() {
    let preset = Preset::named("ascend-a3").unwrap().cluster();
    assert_eq!(*ClusterConfig::load("Ascend-A3").unwrap().cluster(), preset);
    assert_eq!(
        *ClusterConfig::parse(
            "base = 'ascend-a3'\n[device]\n[[level]]\n[host_link]",
            "file"
        )
        .unwrap()
        .cluster(),
        preset
    );
    let config = ClusterConfig::parse(
        "base = 'h200'\n[[level]]\n[[level]]\nsize = 32\n[[level]]\ngb_per_s = 10",
        "file",
    )
    .unwrap();
    assert!(
        config
            .cluster()
            .machine()
            .levels()
            .bounds()
            .eq([Some(8), Some(32), None])
    );
}

#[test]
fn bad_clusters_name_the_cause() {
    assert_refused(
        ClusterConfig::load("h100"),
        "unknown cluster \"h100\"; did you mean \"h100-sxm\"?",
    );
    assert_refused(
        ClusterConfig::load("absent.toml"),
        "cannot read absent.toml",
    );
    for (from, to, cause) in [
        (
            "tflops = 362",
            "tflop = 362",
            "in device, unknown key \"tflop\"; did you mean \"tflops\"?",
        ),
        ("tflops = 362", "", "in device, tflops is missing"),
        ("tflops = 362", "tflops = nan", "must be a finite number"),
        ("\"48GiB\"", "48", "give it a unit"),
        ("gb_per_s = 6.25", "gb_per_s = 0", "in level[1], gb_per_s"),
        ("size = 4", "", "only the last level may be unlimited"),
        (
            "gb_per_s = 6.25",
            "gb_per_s = 6.25\nsize = 2",
            "24 devices do not fit in a machine of 8",
        ),
        ("full-mesh", "fullmesh", "did you mean \"full-mesh\""),
        ("overlap = 0.5", "overlap = 2", "overlap is 2.0"),
    ] {
        assert_refused(
            ClusterConfig::parse(&CLUSTER.replace(from, to), "file"),
            cause,
        );
    }
}

#[test]
fn the_stored_profile_opens_and_profiles_round_trip() {
    let stored = parse_profile(PROFILE, "sample").unwrap();
    assert_eq!(
        (stored.framework(), stored.get(Constant::LayerLaunchUs)),
        (Framework::Nanotron, 1500.0)
    );
    for profile in Framework::ALL
        .iter()
        .map(|&framework| Profile::of(framework))
        .chain([stored])
    {
        assert_eq!(
            parse_profile(&format_profile(&profile), "text").unwrap(),
            profile
        );
    }
    let partial = parse_profile(
        r#"{"version": 1, "framework": "torchtitan", "constants": {"logit_bytes": 2}}"#,
        "text",
    )
    .unwrap();
    assert_eq!(
        partial,
        Profile::of(Framework::Torchtitan)
            .with(Constant::LogitBytes, 2.0)
            .unwrap()
    );
}

#[test]
fn bad_profiles_name_the_cause() {
    for (from, to, cause) in [
        ("version = 1", "version = 2", "version 2; only version 1"),
        (
            "logit_bytes",
            "logits_bytes",
            "did you mean \"logit_bytes\"",
        ),
        ("0.92", "92", "usable_memory is 92, and must be from"),
        ("nanotron", "nanotorn", "did you mean \"nanotron\""),
    ] {
        assert_refused(parse_profile(&PROFILE.replace(from, to), "file"), cause);
    }
}
