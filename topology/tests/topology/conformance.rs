//! Every case of the stored vectors.

use std::num::NonZeroU32;
use std::path::PathBuf;

use serde_json::{Value, json};
use shardwright_topology::{
    AttentionKind, Bytes, HardwareError, HostLink, HostLinkSettings, LevelError, Levels, Machine,
    Mesh, factor,
};

/// The vectors' name for a kind of error.
#[derive(Debug)]
struct Kind(&'static str);

impl From<LevelError> for Kind {
    fn from(error: LevelError) -> Self {
        Self(match error {
            LevelError::Zero { .. } => "zero",
            LevelError::Unbounded { .. } => "unbounded",
            LevelError::DoesNotFit { .. } => "does_not_fit",
            LevelError::PartialServer { .. } => "partial_node",
            other => panic!("unexpected: {other}"),
        })
    }
}

impl From<HardwareError> for Kind {
    fn from(error: HardwareError) -> Self {
        Self(if error == HardwareError::UnknownPreset {
            "unknown_preset"
        } else {
            "bad_link"
        })
    }
}

fn count(value: &Value) -> Option<u32> {
    value.as_u64().map(|count| count.try_into().unwrap())
}

fn levels(input: &Value) -> Result<Levels, LevelError> {
    Levels::new(
        &input["bounds"]
            .as_array()
            .unwrap()
            .iter()
            .map(count)
            .collect::<Vec<_>>(),
    )
}

/// The vectors' order of axes, fastest first. All five multiply into the devices.
const AXES: [&str; 5] = ["tp", "ep", "cp", "dp", "pp"];

fn mesh(input: &Value) -> Result<Mesh, Kind> {
    let axes = AXES.map(|axis| (axis, count(&input[axis]).unwrap_or(1)));
    Mesh::fastest_first(&axes).map_err(|_| Kind("zero"))
}

fn machine(name: &Value) -> Result<Machine, HardwareError> {
    Machine::reference(
        &name
            .as_str()
            .map_or_else(|| name.to_string(), str::to_owned),
    )
}

fn host_link(input: &Value) -> Result<Value, Kind> {
    let mut settings = HostLinkSettings::default();
    let set = |key: &str| input["set"][key].as_f64();
    settings.gib_per_s = set("gib_per_s");
    settings.sustained_tflops = set("sustained_tflops");
    settings.overlap = set("overlap");
    settings.copy_cost_ms_per_gib = set("copy_cost_ms_per_gib");
    settings.ms_per_unit = set("ms_per_unit");
    settings.score_ms_per_unit = set("score_ms_per_unit");
    let link = match &input["preset"] {
        Value::Null => HostLink::new(settings)?,
        name => machine(name)?.host_link().unwrap().with(settings)?,
    };
    let width = Bytes(input["bytes_p"].as_u64().unwrap());
    Ok(json!([
        link.copy_time(Bytes(1)).0,
        link.lost_time(Bytes(1)).0,
        link.sustained().flops_per_s(),
        link.estimate_units_per_s(width),
        link.score_units_per_s(width),
    ]))
}

fn factors(input: &Value) -> Result<Value, Kind> {
    let n = NonZeroU32::new(count(&input["n"]).unwrap()).ok_or(Kind("zero"))?;
    let divisors = factor::divisors(
        n,
        count(&input["min"]).unwrap()..=count(&input["max"]).unwrap_or(u32::MAX),
    );
    let divisors: Vec<u32> = if input["descending"] == true {
        divisors.rev().collect()
    } else {
        divisors.collect()
    };
    Ok(json!({
        "primes": factor::primes(n).collect::<Vec<_>>(),
        "distinct": factor::distinct_primes(n).collect::<Vec<_>>(),
        "pow2": factor::power_of_two(n),
        "divisors": divisors,
    }))
}

fn answer(op: &str, input: &Value) -> Result<Value, Kind> {
    let number = |key: &str| count(&input[key]).unwrap();
    Ok(match op {
        "preset" => {
            let machine = machine(&input["name"])?;
            let host = machine.host_link().unwrap().settings();
            json!({
                "bounds": machine.levels().bounds().collect::<Vec<_>>(),
                "gb_per_s": machine.links().iter().map(|link| link.bandwidth().gb_per_s()).collect::<Vec<_>>(),
                "gib_per_s": host.gib_per_s,
                "sustained_tflops": host.sustained_tflops,
                "overlap": host.overlap,
                "copy_cost_ms_per_gib": host.copy_cost_ms_per_gib,
            })
        }
        "below" => json!(levels(input)?.below(number("level") as usize)?),
        "top_level" => json!(levels(input)?.top_level(number("n"))?),
        "pipeline_bound" => json!(levels(input)?.pipeline_bound(number("n"))?),
        "split_node" => {
            let (inside, servers) = levels(input)?.split_server(number("n"))?;
            json!([inside, servers].map(|n| factor::primes(n).collect::<Vec<_>>()))
        }
        "factor" => factors(input)?,
        "cp_in_node" => {
            let levels = Levels::new(&[Some(number("node")), None])?;
            json!(levels.crossed(&mesh(input)?, &["cp"])? <= Some(0))
        }
        "bandwidth" => json!(
            machine(&input["name"])?.links()[number("level") as usize]
                .bandwidth()
                .gb_per_s()
        ),
        "cp_advice" => {
            json!(AttentionKind::from_name(input["attention"].as_str().unwrap()).advised_cp_limit())
        }
        "host_link" => host_link(input)?,
        other => panic!("unknown op {other}"),
    })
}

fn close(ours: &Value, theirs: &Value) -> bool {
    match (ours, theirs) {
        (Value::Number(a), Value::Number(b)) => {
            let (a, b) = (a.as_f64().unwrap(), b.as_f64().unwrap());
            (a - b).abs() <= 1e-12 * b.abs()
        }
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| close(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| close(a, &b[key]))
        }
        _ => ours == theirs,
    }
}

#[test]
fn conformance_topology() {
    let own = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/vectors");
    let folder = PathBuf::from(std::env::var_os("SHARDWRIGHT_VECTORS").unwrap_or(own.into()));
    let file: Value =
        serde_json::from_slice(&std::fs::read(folder.join("topology.json")).unwrap()).unwrap();
    let cases = file["cases"].as_array().unwrap();
    assert!(!cases.is_empty());
    for case in cases {
        let input = &case["in"];
        // This crate does not spread degrees over levels, so of those cases it answers only `crosses`.
        let op = case["op"].as_str().filter(|&op| op != "assign");
        match op.map(|op| answer(op, input)) {
            None => {}
            Some(Ok(ours)) => assert!(close(&ours, &case["out"]), "got {ours} for {case}"),
            Some(Err(Kind(kind))) => assert_eq!(case["error"], kind, "{case}"),
        }
        if let Some(crosses) = case.get("crosses") {
            let (levels, mesh) = (levels(input).unwrap(), mesh(input).unwrap());
            let crossed = |axis| (axis, json!(levels.crossed(&mesh, &[axis]).unwrap()));
            let ours = Value::from_iter(AXES.map(crossed));
            assert_eq!(&ours, crosses, "{case}");
        }
    }
}
