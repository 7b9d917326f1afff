//! Every case of the stored vectors.

#![allow(deprecated, reason = "`Degrees` must go on working")]

use std::num::NonZeroU32;
use std::path::PathBuf;

use serde_json::{Value, json};
use shardwright_topology::{
    AttentionKind, Bytes, Degrees, HardwareError, HostLink, HostLinkSettings, LevelError, Levels,
    Machine, ParallelAxis, factor,
};

/// The vectors' name for a kind of error.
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

fn degrees(input: &Value) -> Result<Degrees, LevelError> {
    let degree = |axis: ParallelAxis| count(&input[axis.name()]).unwrap_or(1);
    ParallelAxis::ALL
        .into_iter()
        .try_fold(Degrees::default(), |degrees, axis| {
            degrees.with(axis, degree(axis))
        })
}

fn machine(name: &Value) -> Result<Machine, HardwareError> {
    Machine::reference(
        &name
            .as_str()
            .map_or_else(|| name.to_string(), str::to_owned),
    )
}

fn per_axis(value: impl Fn(ParallelAxis) -> Value) -> Value {
    ParallelAxis::ALL
        .into_iter()
        .map(|axis| (axis.name(), value(axis)))
        .collect()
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
        "assign" => {
            let placement = levels(input)?.assign(degrees(input)?)?;
            per_axis(|axis| json!(placement.factors(axis)))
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
            json!(levels.crossed_when_packed(degrees(input)?, ParallelAxis::Cp)? <= Some(0))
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
        match answer(case["op"].as_str().unwrap(), input) {
            Ok(ours) => assert!(close(&ours, &case["out"]), "got {ours} for {case}"),
            Err(Kind(kind)) => assert_eq!(case["error"], kind, "{case}"),
        }
        if let Some(crosses) = case.get("crosses") {
            let (levels, degrees) = (levels(input).unwrap(), degrees(input).unwrap());
            let ours = per_axis(|axis| json!(levels.crossed_when_packed(degrees, axis).unwrap()));
            assert_eq!(&ours, crosses, "{case}");
        }
    }
}
