//! Layout files, and writing profiles.

use serde_json::{Value, json};
use shardwright_config_io::{ClusterConfig, Error, SavedLayout, read_profile, write_profile};
use shardwright_cost_model::{
    Constant, Determinism, Estimate, Framework, Model, Planner, Profile, Recompute, Space, Zero,
};

use crate::assert_refused;

const SAMPLE: &str = include_str!("../samples/layout-v1.json");

fn edited(edit: impl FnOnce(&mut Value)) -> Result<SavedLayout, Error> {
    let mut file = serde_json::from_str(SAMPLE).unwrap();
    edit(&mut file);
    SavedLayout::parse(&file.to_string(), "layout.json")
}

fn priced(saved: &SavedLayout) -> Estimate {
    saved.planner().estimate(saved.layout()).unwrap()
}

fn calibrated() -> Profile {
    let profile = Profile::of(Framework::Nanotron);
    profile.with(Constant::UsableMemory, 0.1 + 0.7).unwrap()
}

#[test]
fn a_layout_of_the_first_version_opens_whole() {
    let saved = SavedLayout::parse(SAMPLE, "layout.json").unwrap();
    let (layout, planner) = (saved.layout(), saved.planner());
    assert_eq!(
        [layout.tp, layout.pp, layout.vpp, layout.ep, layout.etp()],
        [2, 3, 2, 4, 1]
    );
    assert_eq!((layout.zero, layout.shard_group), (Zero::Weights, Some(4)));
    assert_eq!(layout.recompute, Recompute::Selective);
    assert_eq!(saved.stage_layers(), [5, 5, 5, 6, 6, 5]);
    assert_eq!((saved.meshes().world(), saved.meshes().dp()), (48, 8));
    assert_eq!(planner.job().global_batch, 192);
    assert_eq!(planner.job().determinism, Some(Determinism::default()));
    assert_eq!(planner.profile().framework(), Framework::Torchtitan);
    assert_eq!(planner.model().parameters().0, 46_702_792_704);
    assert_eq!(saved.cluster().name(), "h100-sxm");
    assert_eq!(saved.model_name(), "mixtral-8x7b");
}

#[test]
fn every_layout_reads_back_with_the_same_estimate_and_needs_no_other_file() {
    let text = "base = 'ascend-a2'\ndevices = 64\n[[level]]\nsize = 4\n[[level]]\ngb_per_s = 12.3";
    let cluster = ClusterConfig::parse(text, "lab.toml").unwrap();
    let sample = *edited(|_| {}).unwrap().planner();
    let mut job = *sample.job();
    job.expert_skew = 1.1;
    job.overlap = false;
    let mut space = Space::untuned();
    space.micro_batch = Some(1);
    space.offload = None;
    space.schedule = None;
    let mut layouts = 0;
    for profile in [calibrated(), Profile::default()] {
        let planner = Planner::new(sample.model(), cluster.cluster(), &job, &profile).unwrap();
        planner.for_each_layout(&space, |estimate| {
            layouts += 1;
            if layouts % 199 != 0 {
                return;
            }
            let saved = SavedLayout::new("m", &cluster, &planner, &estimate.layout).unwrap();
            let read = SavedLayout::parse(&saved.to_json(), "layout.json").unwrap();
            assert_eq!((&priced(&read), read.cluster()), (estimate, &cluster));
            let dealt = planner.stages(&estimate.layout).unwrap().sizes();
            assert!(dealt.eq(read.stage_layers().iter().copied()));
        });
    }
    assert!(layouts > 10_000, "{layouts}");
}

#[test]
fn a_key_that_is_left_out_means_what_leaving_out_its_flag_does() {
    let saved = edited(|file| file["layout"] = json!({"tp": "4", "ep": 2.0})).unwrap();
    let mut space = Space::default();
    space.tp = Some(4);
    space.ep = Some(2);
    assert_eq!(*saved.layout(), space.pinned_layout());
    assert_eq!(saved.stage_layers(), [32]);
}

#[test]
fn a_count_below_zero_may_be_spelt_like_any_other() {
    for spelling in [json!(-4096), json!(-4096.0), json!("-4k")] {
        let extras = json!({"layers": spelling});
        let saved = edited(|file| file["model"]["architecture"]["extras"] = extras).unwrap();
        assert_eq!(saved.planner().model().architecture().extras.layers, -4096);
    }
}

#[test]
fn a_layout_that_contradicts_itself_is_refused() {
    for (pointer, value, cause) in [
        ("/version", json!(3), "of version 3; only versions 1 to 2"),
        ("/format", json!(null), "not a saved layout"),
        ("/layout/tp", json!(0), "tp is 0"),
        ("/layout/dp", json!(4), "dp is 4, but 48 devices"),
        (
            "/layout/vpp",
            json!(1),
            "list 6 chunks, but pp 3 × vpp 1 is 3",
        ),
        (
            "/layout/stage_layers/0",
            json!(6),
            "add up to 33, but the model has 32",
        ),
        (
            "/job/devices",
            json!(50),
            "is 6, which does not divide the 50 devices",
        ),
        ("/job", json!({"device": 4}), "did you mean \"devices\""),
        ("/cluster", json!("/etc/cluster.toml"), "unknown cluster"),
        (
            "/profile",
            json!("torchtitian"),
            "did you mean \"torchtitan\"",
        ),
        (
            "/model/architecture/heads",
            json!(0),
            "attention heads is 0",
        ),
    ] {
        assert_refused(
            edited(|file| *file.pointer_mut(pointer).unwrap() = value),
            cause,
        );
    }
}

#[test]
fn another_model_is_refused_with_both_figures_unless_only_its_vocabulary_differs() {
    let saved = edited(|_| {}).unwrap();
    let mut other = *saved.planner().model().architecture();
    other.vocab += 2;
    saved.check_model(&Model::new(other).unwrap()).unwrap();
    other.layers = 40;
    other.kv_heads = 4;
    assert_refused(
        saved.check_model(&Model::new(other).unwrap()),
        "layout.json: it is for a model with 32 layers, not 40; 8 KV heads, not 4",
    );
    let elsewhere = ClusterConfig::load("v100").unwrap();
    assert_refused(
        SavedLayout::new("m", &elsewhere, saved.planner(), saved.layout()),
        "not for the cluster \"v100\"",
    );
}

#[test]
fn a_profile_is_written_in_the_format_of_its_name() {
    let folder = tempfile::tempdir().unwrap();
    for (name, start) in [("ours.toml", "version"), ("ours.json", "{")] {
        let path = folder.path().join(name);
        write_profile(&path, &calibrated()).unwrap();
        assert!(std::fs::read_to_string(&path).unwrap().starts_with(start));
        assert_eq!(read_profile(&path).unwrap(), calibrated());
    }
    let nowhere = write_profile(folder.path().join("no/such.toml"), &calibrated());
    assert!(matches!(nowhere, Err(Error::Write { .. })));
}

#[test]
fn edited_stage_sizes_are_priced() {
    let even = edited(|_| {}).unwrap();
    let lopsided =
        edited(|file| file["layout"]["stage_layers"] = json!([8, 4, 4, 8, 4, 4])).unwrap();
    assert!(priced(&lopsided).time.total().0 > 1.2 * priced(&even).time.total().0);
    assert!(priced(&lopsided).memory.weights > priced(&even).memory.weights);
}

#[test]
fn a_layout_with_a_recipes_features_opens_whole() {
    let text = include_str!("../samples/layout-v1-recipe.json");
    let saved = SavedLayout::parse(text, "layout.json").unwrap();
    let (layout, job) = (saved.layout(), saved.planner().job());
    assert!(layout.is_folded() && layout.tp_overlap && job.bf16_moments);
    assert_eq!(layout.recompute.to_string(), "norm,activation + 2 layers");
    assert_eq!((job.mtp_layers, job.document_len), (1, Some(1024)));
    assert_eq!(saved.stage_layers(), [16, 16, 16, 13]);
    // Every key that the file has is written back with its value, but for the `none` that its layers overrode.
    let [mut read, written] =
        [text, &saved.to_json()].map(|text| serde_json::from_str::<Value>(text).unwrap());
    read["layout"]["recompute"] = json!("full");
    for part in ["layout", "job"] {
        for (key, value) in read[part].as_object().unwrap() {
            assert_eq!(&written[part][key], value, "{key}");
        }
    }
}

#[test]
fn every_tuned_layout_reads_back_with_the_same_estimate() {
    let sample = edited(|_| {}).unwrap();
    let mut space = Space::tuned();
    space.cp = Some(1);
    space.offload = None;
    for framework in [Framework::MindSpeed, Framework::MegatronCore] {
        let planner = sample.planner().with_profile(&Profile::of(framework));
        let layouts = planner.plan(&space, 1000).unwrap().layouts;
        assert_eq!(layouts.len(), 1000);
        for estimate in layouts.iter().step_by(7) {
            let saved =
                SavedLayout::new("m", sample.cluster(), &planner, &estimate.layout).unwrap();
            let read = SavedLayout::parse(&saved.to_json(), "layout.json").unwrap();
            assert_eq!(
                (priced(&read).time, priced(&read).memory),
                (estimate.time, estimate.memory)
            );
        }
    }
}

/// The first release wrote these, each from flags of which one overrode another.
const OVERRIDING: [(&str, &str, &str); 4] = [
    (
        include_str!("../samples/layout-v1-full-no-layers.json"),
        "norm",
        "recompute_layers is 0",
    ),
    (
        include_str!("../samples/layout-v1-full-modules.json"),
        "full",
        "leaves no layer",
    ),
    (
        include_str!("../samples/layout-v1-none-layers.json"),
        "3 layers",
        "recompute is none",
    ),
    (
        include_str!("../samples/layout-v1-unused-details.json"),
        "none",
        "need offload to be",
    ),
];

#[test]
fn keys_that_overrode_each_other_keep_their_meaning_in_version_1_alone() {
    for (text, recomputed, cause) in OVERRIDING {
        let saved = SavedLayout::parse(text, "layout.json").unwrap();
        let layout = saved.layout();
        assert_eq!(layout.recompute.to_string(), recomputed);
        assert_eq!((layout.offload_layers, layout.ulysses_degree), (None, None));
        let again = SavedLayout::parse(&saved.to_json(), "layout.json").unwrap();
        assert_eq!(again.layout(), layout);
        let current = text.replace("\"version\": 1", "\"version\": 2");
        assert_refused(SavedLayout::parse(&current, "layout.json"), cause);
    }
}

#[test]
fn a_layout_of_the_second_version_opens_whole() {
    let text = include_str!("../samples/layout-v2.json");
    let saved = SavedLayout::parse(text, "layout.json").unwrap();
    assert_eq!(
        saved.layout().to_string(),
        "tp 2, pp 2, ep 4, etp 1, zero 1, micro-batch 1, recomputing norm + 3 layers, activations offloaded, chosen \
         stage sizes"
    );
    assert_eq!(saved.stage_layers(), [17, 15]);
}

#[test]
fn a_layout_opens_whether_or_not_it_would_be_offered() {
    let saved = edited(|file| file["layout"] = json!({"pp": 3, "zero": 2})).unwrap();
    assert!(saved.planner().check(saved.layout()).is_err() && !priced(&saved).fits());
}
