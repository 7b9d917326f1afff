//! Comparisons with the output of HyperParallel, PyTorch DTensor and JAX.

use std::path::PathBuf;

use serde_json::{Value, from_value, json};
use shardwright_reshard_math::{
    Layout, LayoutError, Mesh, Placement, Plan, Ranks, Region, Transfer,
};

fn cases(file: &str) -> Vec<Value> {
    let own = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/vectors");
    let folder = std::env::var_os("SHARDWRIGHT_VECTORS").map_or_else(own, PathBuf::from);
    let all: Value = serde_json::from_slice(&std::fs::read(folder.join(file)).unwrap()).unwrap();
    let cases = all["cases"].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    cases
}

fn check(case: &Value, answer: Result<Value, LayoutError>) {
    let label = |error| match error {
        LayoutError::RankCount { .. } => "rank_count",
        LayoutError::RankRepeated { .. } => "rank_repeated",
        LayoutError::DimCount { .. } => "dim_count",
        LayoutError::AxisRange { .. } => "axis_range",
        LayoutError::AxisRepeated { .. } => "axis_repeated",
        LayoutError::PositionRange { .. } => "position_range",
        LayoutError::NotATarget { .. } => "not_a_target",
        LayoutError::Uneven { .. } => "uneven",
        other => panic!("{other} in {case}"),
    };
    let expected = case["error"]
        .as_str()
        .map_or_else(|| Ok(case["out"].clone()), Err);
    assert_eq!(answer.map_err(label), expected, "case {}", case["id"]);
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn lengths(list: &Value) -> Vec<u64> {
    from_value(list.clone()).unwrap()
}

fn mesh(sizes: &Value) -> Mesh {
    Mesh::new(&from_value::<Vec<u32>>(sizes.clone()).unwrap()).unwrap()
}

fn from_axes(shape: &[u64], mesh: Mesh, axes: &Value) -> Result<Layout, LayoutError> {
    // A negative axis is as much out of range as a huge one.
    let axis = |axis: &Value| axis.as_u64().map_or(usize::MAX, |axis| axis as usize);
    let axes: Vec<Vec<usize>> = items(axes)
        .map(|axes| items(axes).map(axis).collect())
        .collect();
    Layout::from_axes(
        shape,
        mesh,
        &axes.iter().map(Vec::as_slice).collect::<Vec<_>>(),
    )
}

fn from_map(shape: &[u64], mesh: Mesh, map: &Value) -> Result<Layout, LayoutError> {
    let entries = |entry: &Value| {
        from_value(entry.clone()).unwrap_or_else(|_| vec![entry.as_i64().unwrap() as i32])
    };
    let map: Vec<Vec<i32>> = items(map).map(entries).collect();
    Layout::from_tensor_map(
        shape,
        mesh,
        &map.iter().map(Vec::as_slice).collect::<Vec<_>>(),
    )
}

type Notation = (
    &'static str,
    fn(&[u64], Mesh, &Value) -> Result<Layout, LayoutError>,
);

fn ranked(
    shape: &[u64],
    spec: &Value,
    (key, read): Notation,
) -> Result<(Layout, Vec<u32>), LayoutError> {
    if spec.is_null() {
        return Ok((Layout::whole(shape)?, vec![0]));
    }
    let ranks: Vec<u32> = from_value(spec["ranks"].clone()).unwrap();
    Ranks::listed(&mesh(&spec["mesh"]), &ranks)?;
    Ok((read(shape, mesh(&spec["mesh"]), &spec[key])?, ranks))
}

fn shown(region: &Region) -> Value {
    region
        .ranges()
        .map(|range| json!([range.start, range.end]))
        .collect()
}

fn boxes(layout: &Layout) -> Value {
    (0..layout.mesh().positions())
        .map(|at| shown(&layout.shard(at).unwrap().region().unwrap()))
        .collect()
}

fn region(ranges: &Value) -> Region {
    let (start, size): (Vec<_>, Vec<_>) = items(ranges)
        .map(lengths)
        .map(|r| (r[0], r[1].saturating_sub(r[0])))
        .unzip();
    Region::new(&start, &size).unwrap()
}

fn plan(input: &Value, notation: Notation) -> Result<Value, LayoutError> {
    let shape = lengths(&input["shape"]);
    let (source, source_ranks) = ranked(&shape, &input["from"], notation)?;
    let (target, target_ranks) = ranked(&shape, &input["to"], notation)?;
    let senders = Ranks::listed(source.mesh(), &source_ranks)?;
    let plan = Plan::new(&source, &target)?
        .with_ranks(senders, Ranks::listed(target.mesh(), &target_ranks)?)?;
    let rank = if input["to"].is_null() {
        0
    } else {
        from_value(input["target"].clone()).unwrap()
    };
    let mut pieces: Vec<Transfer> = plan.receives(rank)?.collect();
    pieces.sort_by_key(|piece| senders.position(piece.from));
    #[cfg(feature = "alloc")]
    assert_eq!(plan.pieces(rank)?, pieces);
    let pieces = pieces.iter().map(|piece| {
        json!([
            piece.from,
            shown(&piece.region),
            shown(piece.source.region())
        ])
    });
    let held = plan.target_shard(rank).unwrap().region().unwrap();
    Ok(json!({"box": shown(&held), "pieces": pieces.collect::<Value>()}))
}

#[test]
fn conformance_with_hyperparallel() {
    // `Plan::new` takes two layouts, so a plan without any does not compile.
    for case in cases("reshard.json")
        .iter()
        .filter(|case| case["error"] != "no_layout")
    {
        let input = &case["in"];
        for notation in [("axes", from_axes as _), ("map", from_map as _)] {
            let answer = match case["op"].as_str().unwrap() {
                "coords" => mesh(&input["mesh"])
                    .coordinates(from_value(input["position"].clone()).unwrap())
                    .map(Iterator::collect),
                "boxes" => ranked(&lengths(&input["shape"]), &input["layout"], notation)
                    .map(|(layout, _)| boxes(&layout)),
                "intersect" => region(&input["a"])
                    .intersect(&region(&input["b"]))
                    .map(|both| both.as_ref().map_or(Value::Null, shown)),
                "plan" => plan(input, notation),
                other => panic!("unknown op {other}"),
            };
            check(case, answer);
        }
    }
}

#[test]
fn conformance_with_jax() {
    for case in cases("reshard_jax.json") {
        let layout = ranked(
            &lengths(&case["in"]["shape"]),
            &case["in"],
            ("axes", from_axes),
        );
        check(
            &case,
            layout.and_then(|(layout, _)| layout.check_even().map(|()| boxes(&layout))),
        );
    }
}

/// For each position and dimension, the ranges held.
fn runs(layout: &Layout) -> Vec<Vec<Vec<[u64; 2]>>> {
    let of_position = |position| {
        let shard = layout.shard(position).unwrap();
        let of_dim = |dim| {
            shard
                .ranges(dim)
                .map(|range| [range.start, range.end])
                .collect()
        };
        (0..layout.shape().len()).map(of_dim).collect()
    };
    (0..layout.mesh().positions()).map(of_position).collect()
}

#[test]
fn conformance_with_dtensor() {
    for case in cases("reshard_dtensor.json") {
        let (input, id) = (&case["in"], &case["id"]);
        let placement = |p: &Value| match (p[1].as_u64(), p[2].as_u64()) {
            (Some(dim), Some(groups)) => Placement::StridedShard(dim as usize, groups),
            (Some(dim), None) => Placement::Shard(dim as usize),
            _ => Placement::Replicate,
        };
        let placements: Vec<_> = items(&input["placements"]).map(placement).collect();
        let (shape, mesh) = (lengths(&input["shape"]), mesh(&input["mesh"]));
        let layout = Layout::from_placements(&shape, mesh, &placements).unwrap();
        let held = runs(&layout);
        let shapes_and_offsets = held.iter().zip(0..).map(|(dims, position)| {
            let offset = dims
                .iter()
                .zip(&shape)
                .map(|(ranges, &len)| ranges.first().map_or(len, |range| range[0]));
            json!([
                layout.shard(position).unwrap().shape().to_vec(),
                offset.collect::<Value>()
            ])
        });
        check(&case, Ok(shapes_and_offsets.collect()));
        if !case["runs"].is_null() {
            assert_eq!(json!(held), case["runs"], "case {id}");
        }
        if !case["axes"].is_null() {
            let elements = |held: Vec<Vec<Vec<_>>>| {
                held.into_iter()
                    .map(|dims| dims.iter().all(|ranges| !ranges.is_empty()).then_some(dims))
            };
            let nested = from_axes(&shape, mesh, &case["axes"]).unwrap();
            assert!(elements(runs(&nested)).eq(elements(held)), "case {id}");
        }
    }
}
