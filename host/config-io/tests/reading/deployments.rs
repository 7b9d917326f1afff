//! Saved deployments and serving profiles.

use shardwright_config_io::{SavedDeployment, SavedServingProfile};
use shardwright_cost_model::serving::{Engine, Role, ServingConstant, Stack};

use crate::assert_refused;

const DEPLOYMENT: &str = include_str!("../samples/deployment-v1.json");
const PROFILE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/samples/serving-profile-v1.toml"
);

#[test]
fn the_stored_deployment_opens_whole() {
    let saved = SavedDeployment::parse(DEPLOYMENT, "sample").unwrap();
    let deployment = saved.deployment();
    assert_eq!(
        (deployment.engine, deployment.devices()),
        (Engine::VllmAscend, 96)
    );
    assert_eq!(
        deployment.decode.to_string(),
        "1 × (tp 1, dp 32, ep 32, o_proj 8, lmhead 16, 32 redundant experts)"
    );
    assert_eq!(
        saved.pool(Role::Prefill).unwrap().to_string(),
        "2 × (tp 8, dp 4, ep 32)"
    );
    assert_eq!(deployment.speculation.unwrap().draft_tokens, 1);
    assert_eq!(saved.workload().unwrap().concurrency, 512);
    let profile = SavedServingProfile::read(PROFILE).unwrap().profile;
    assert_eq!(saved.planner().own_profile(), Some(&profile));

    let again = SavedDeployment::parse(&saved.to_json(), "again").unwrap();
    assert_eq!(
        (again.deployment(), again.workload()),
        (deployment, saved.workload())
    );
}

#[test]
fn the_stored_profile_opens_and_is_written_without_loss() {
    let saved = SavedServingProfile::read(PROFILE).unwrap();
    assert_eq!(
        (saved.stack, saved.profile.get(ServingConstant::LayerUs)),
        (Stack::Ascend, 200.0)
    );
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("profile.toml");
    saved.write(&path).unwrap();
    assert_eq!(
        SavedServingProfile::read(path).unwrap().profile,
        saved.profile
    );
}

#[test]
fn an_edited_deployment_is_checked() {
    let edits = [
        (r#""version": 1"#, r#""version": 2"#, "version 2"),
        (r#""dp": 32"#, r#""dpp": 32"#, "dpp"),
        (r#""dp": 32"#, r#""dp": 16"#, "96"),
        (
            "shardwright-deployment",
            "shardwright-layout",
            "not a saved deployment",
        ),
    ];
    for (from, to, cause) in edits {
        assert_refused(
            SavedDeployment::parse(&DEPLOYMENT.replacen(from, to, 1), "sample"),
            cause,
        );
    }
}
