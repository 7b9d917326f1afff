//! The `hccl` order against a simulation of HCCL's own task lists.

use std::path::PathBuf;

use serde_json::Value;
use shardwright_det_pipeline::{DType, Form, Job, Order, Partition, Reduction, Shape};

use crate::cluster::run_leaves;
use crate::oracle::to_bytes;

fn cases(kind: &str) -> Vec<Value> {
    let own = || PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/vectors");
    let folder = std::env::var_os("SHARDWRIGHT_VECTORS").map_or_else(own, PathBuf::from);
    let file = std::fs::read(folder.join("det_pipeline.json")).unwrap();
    let cases = serde_json::from_slice::<Value>(&file).unwrap()[kind]
        .as_array()
        .unwrap()
        .clone();
    assert!(!cases.is_empty(), "no {kind} case");
    cases
}

fn shape(case: &Value) -> Shape<'static> {
    let count = |key: &str| case[key].as_u64().unwrap() as u32;
    Shape::new(count("servers"), count("devices")).unwrap()
}

#[test]
fn conformance_of_bracketings() {
    for case in cases("bracketing") {
        let (shape, sum) = (shape(&case), Reduction::sum(DType::F32));
        let counts = Partition::even(shape.ranks().into(), shape.ranks()).unwrap();
        for job in [
            Job::all_reduce(shape, sum, 1),
            Job::reduce_scatter(shape, sum, counts),
        ] {
            let job = job.with_order(Order::Hccl).with_form(Form::Serial);
            assert_eq!(job.bracketing().unwrap().to_string(), case["sum"]);
            // The steps, and not only their description, have that tree.
            job.lower().unwrap().list().verify().unwrap();
        }
    }
}

#[test]
fn conformance_of_sums() {
    for case in cases("numeric") {
        let dtype: DType = serde_json::from_value(case["dtype"].clone()).unwrap();
        let elements = |hex: &Value| -> Vec<u64> {
            let digits = hex
                .as_str()
                .unwrap()
                .as_bytes()
                .chunks(2 * dtype.size() as usize);
            digits
                .map(|digits| u64::from_str_radix(str::from_utf8(digits).unwrap(), 16).unwrap())
                .collect()
        };
        let leaves: Vec<_> = case["inputs"]
            .as_array()
            .unwrap()
            .iter()
            .map(elements)
            .collect();
        let expected = to_bytes(dtype, &elements(&case["expected"]));
        let (shape, sum, len) = (shape(&case), Reduction::sum(dtype), leaves[0].len() as u64);
        for &form in Form::ALL {
            let run =
                |job: Job<'_>| run_leaves(job.with_order(Order::Hccl).with_form(form), &leaves);
            if case["op"] == "all_reduce" {
                assert_eq!(
                    run(Job::all_reduce(shape, sum, len)),
                    vec![expected.clone(); leaves.len()]
                );
            } else {
                let counts = Partition::even(len, shape.ranks()).unwrap();
                assert_eq!(
                    run(Job::reduce_scatter(shape, sum, counts)).concat(),
                    expected
                );
            }
        }
    }
}
