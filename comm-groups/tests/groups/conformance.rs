//! The answers of cann-recipes-infer, corrected, and of Megatron-Core.

use std::path::PathBuf;

use serde_json::{Value, from_value, json};
use shardwright_comm_groups::{
    AxisOrder, CommunicatorId, ExpansionMode, Family, FamilyError, LayoutError, Mesh, Meshes,
    Options, Parallelism, Plan, PlanError, Rank,
};

use crate::{groups, lists, numbers, ranks};

type Answer = Result<Value, &'static str>;

fn check(file: &str, answer: impl Fn(&str, &Value, &Value) -> Answer) {
    let folder = std::env::var_os("SHARDWRIGHT_VECTORS").map_or_else(
        || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/vectors"),
        PathBuf::from,
    );
    let vectors: Value =
        serde_json::from_slice(&std::fs::read(folder.join(file)).unwrap()).unwrap();
    let cases = vectors["cases"].as_array().unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let expected = case["error"]
            .as_str()
            .map_or_else(|| Ok(case["out"].clone()), Err);
        assert_eq!(
            answer(case["op"].as_str().unwrap(), &case["in"], &case["out"]),
            expected,
            "case {}: {}",
            case["id"],
            case["in"]
        );
    }
}

fn number(value: &Value) -> u32 {
    from_value(value.clone()).unwrap()
}

/// A negative rank is as far outside the job as any.
fn rank_list(value: &Value) -> Vec<u32> {
    value
        .as_array()
        .unwrap()
        .iter()
        .map(|rank| from_value(rank.clone()).unwrap_or(u32::MAX))
        .collect()
}

fn family(world: u32, given: &Value) -> Result<Family<'static>, &'static str> {
    let family = if let Some(listed) = given["groups"].as_array() {
        Family::explicit(
            world,
            groups(&listed.iter().map(rank_list).collect::<Vec<_>>()),
        )
    } else {
        let (count, size) = (number(&given["num"]), number(&given["size"]));
        let stride = given.get("stride").map_or(1, number);
        match &given["starts"] {
            Value::Null => Family::strided(world, count, size, stride),
            starts => Family::strided_from(world, count, size, stride, ranks(&rank_list(starts))),
        }
    };
    family.map_err(|error| match error {
        FamilyError::NoGroups | FamilyError::Empty { .. } => "empty",
        FamilyError::NotAscending { .. } => "not_ascending",
        FamilyError::OutOfRange { .. } => "out_of_range",
        FamilyError::Overlap { .. } => "overlap",
        FamilyError::SizeMismatch { .. } => "size_mismatch",
        FamilyError::Zero { .. } => "zero",
        FamilyError::BadStride { .. } => "bad_stride",
        FamilyError::StartCount { .. } => "starts_len",
        other => panic!("{other}"),
    })
}

fn step(plan: &mut Plan<'static>, given: &Value) -> Answer {
    let mut options = Options::default()
        .with_mode(ExpansionMode::from_code(given["mode"].as_u64().unwrap_or(0) as u32).unwrap());
    if let Some(mib) = given["buffer_mb"].as_u64() {
        options = options.with_buffer_mib(mib as u32);
    }
    if let Some(platform) = given["platform"].as_str() {
        options = options.with_platform(platform.parse().unwrap());
    }
    if given["exclusive"] == true {
        options = options.exclusive();
    }
    let (name, before) = (given["name"].as_str().unwrap(), plan.creations().count());
    plan.add_with(name, family(plan.world(), given)?, options)
        .map_err(|error| match error {
            PlanError::NameTaken { .. } | PlanError::OptionsDiffer { .. } => "name_taken",
            other => panic!("{other}"),
        })?;
    let ids: Vec<_> = [CommunicatorId::WORLD]
        .into_iter()
        .chain(plan.creations().map(|creation| creation.id))
        .collect();
    let places = || (0..plan.world()).map(|rank| plan.membership(name, Rank(rank)).unwrap());
    Ok(json!({
        "created": plan.creations().skip(before).map(|creation| numbers(creation.members)).collect::<Vec<_>>(),
        "comm": places().map(|place| Some(ids.binary_search(&place?.communicator?).unwrap())).collect::<Vec<_>>(),
        "index": places().map(|place| Some(place?.position)).collect::<Vec<_>>(),
    }))
}

#[test]
fn conformance_comm_groups() {
    check("comm_groups.json", |op, given, _| match op {
        "strided" | "explicit" => Ok(json!(lists(&family(number(&given["world"]), given)?))),
        "control" => {
            let [dp, tp, cp] = ["dp", "tp", "cp"].map(|key| number(&given[key]));
            let mut plan = Plan::new(dp * tp * cp).unwrap();
            plan.add_control_groups(tp, cp).unwrap();
            let created = |name| {
                let named = plan.creations().filter(|creation| creation.family == name);
                Some(
                    named
                        .map(|creation| numbers(creation.members))
                        .collect::<Vec<_>>(),
                )
                .filter(|all| !all.is_empty())
            };
            Ok(
                json!({"leaders": created("dp_leader_group").map(|all| all.concat()),
                    "blocks": created("tp_cpu_group")}),
            )
        }
        "registry" => {
            let platform = given["platform"].as_str().unwrap().parse().unwrap();
            let mut plan = Plan::with_defaults(
                number(&given["world"]),
                number(&given["buffer_mb"]),
                platform,
            )
            .unwrap();
            let steps = given["steps"].as_array().unwrap().iter();
            Ok(steps
                .map(|given| step(&mut plan, given).unwrap_or_else(|error| json!({"error": error})))
                .collect())
        }
        other => panic!("unknown op {other}"),
    });
}

fn refusal(error: LayoutError) -> &'static str {
    match error {
        LayoutError::AxisMissing { .. } => "axis_missing",
        LayoutError::SizeMismatch { .. } => "size_mismatch",
        LayoutError::PipelineMismatch { .. } => "pp_mismatch",
        other => panic!("{other}"),
    }
}

fn along(mesh: &Mesh, token: &str) -> Family<'static> {
    Family::along(mesh, &token.split('-').collect::<Vec<_>>()).unwrap()
}

/// The groups for each token that `expected` has.
fn by_token(expected: &Value, family: impl Fn(&str) -> Family<'static>) -> Value {
    let tokens = expected.as_object().into_iter().flatten();
    tokens
        .map(|(token, _)| (token.clone(), json!(lists(&family(token)))))
        .collect()
}

#[test]
fn conformance_megatron_groups() {
    check("megatron_groups.json", |op, given, expected| {
        let order: AxisOrder = given["order"].as_str().unwrap().parse().unwrap();
        let [tp, cp, ep, pp] = ["tp", "cp", "ep", "pp"].map(|key| number(&given[key]));
        if op == "job" {
            let degrees = Parallelism {
                tp,
                cp,
                pp,
                ep,
                etp: from_value(given["etp"].clone()).unwrap(),
            };
            let meshes = Meshes::new(number(&given["world"]), degrees, order).map_err(refusal)?;
            let expert_name = |token: &str| token.replace("tp", "etp").replace("dp", "edp");
            return Ok(json!({
                "dp": meshes.dp(),
                "edp": meshes.edp(),
                "dense": by_token(&expected["dense"], |token| meshes.family(token).unwrap()),
                "expert": by_token(&expected["expert"], |token| meshes.family(&expert_name(token)).unwrap()),
            }));
        }
        let mesh = order
            .mesh(tp, cp, ep, number(&given["dp"]), pp)
            .map_err(refusal)?;
        if op == "grid" {
            return Ok(by_token(expected, |token| {
                along(&mesh, token)
                    .shifted(number(&given["offset"]))
                    .unwrap()
            }));
        }
        assert_eq!(op, "probe");
        let family = along(&mesh, given["token"].as_str().unwrap());
        let at = expected["at"].as_array().unwrap().iter().map(|triple| {
            let rank = family
                .get(number(&triple[0]))
                .unwrap()
                .get(number(&triple[1]))
                .unwrap();
            let (group, members) = family.group_of(rank).unwrap();
            [group, members.position(rank).unwrap(), rank.0]
        });
        Ok(
            json!({"count": family.count(), "size": family.get(0).unwrap().size(), "at": at.collect::<Vec<_>>()}),
        )
    });
}
