//! `sum`.

use std::path::Path;

use sha2::{Digest, Sha256};
use shardwright_det_runtime::{Op, Reduce, bf16, oracle};
use shardwright_reshard_io::{Dtype, TensorFile, TensorFileWriter, TensorInfo};

use crate::{json_lines, refused};

/// More than one window of `sum`.
const LONG: usize = 600_001;

pub fn write(path: &Path, tensors: &[(&str, Dtype, &[u64], &[u8])]) {
    let infos = tensors
        .iter()
        .map(|&(name, dtype, shape, _)| TensorInfo::new(name, dtype, shape).unwrap());
    let mut file = TensorFileWriter::create(path, infos).unwrap();
    tensors
        .iter()
        .for_each(|&(name, .., bytes)| file.append(name, bytes).unwrap());
    file.finish().unwrap();
}

pub fn read(path: &Path, name: &str) -> Vec<u8> {
    let file = TensorFile::open(path).unwrap();
    let mut bytes = vec![0; file.tensor(name).unwrap().bytes() as usize];
    file.read(name, 0, &mut bytes).unwrap();
    bytes
}

#[test]
fn every_cluster_writes_the_oracles_bits() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, files) = (folder.path(), "0 1 2 3 4 5 6");
    let long: Vec<Vec<f32>> = (0..7)
        .map(|leaf| oracle::awkward_leaf(leaf, LONG))
        .collect();
    let narrow: Vec<Vec<bf16>> = (0..7).map(|leaf| oracle::sample_leaf(leaf, 60)).collect();
    for leaf in 0..7 {
        write(
            &folder.join(leaf.to_string()),
            &[
                (
                    "long",
                    Dtype::F32,
                    &[LONG as u64],
                    bytemuck::cast_slice(&long[leaf]),
                ),
                (
                    "narrow",
                    Dtype::Bf16,
                    &[6, 10],
                    bytemuck::cast_slice(&narrow[leaf]),
                ),
                ("count", Dtype::U8, &[], &[100]),
                ("empty", Dtype::F64, &[0, 3], &[]),
            ],
        );
    }
    let sum = |flags: &str| {
        json_lines(folder, &format!("sum {files} --output out {flags}"))[0]["sha256"].clone()
    };
    let (out, hash) = (folder.join("out"), sum("--ranks 1"));
    let on_disk: String = Sha256::digest(std::fs::read(&out).unwrap())
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    assert_eq!(hash, on_disk);
    assert!(
        read(&out, "long")
            == bytemuck::cast_slice::<_, u8>(&oracle::reduce(&long, Op::Sum, 1).unwrap())
    );
    assert_eq!(read(&out, "count"), [(700 % 256) as u8]);
    for cluster in [
        "--ranks 3 --backend shm",
        "--servers 2 --per-server 3",
        "--per-server 4,5 --backend shm",
    ] {
        assert_eq!(sum(cluster), hash, "{cluster}");
    }
    assert_ne!(sum("--ranks 2 --accumulate f32"), hash);
    let wide = oracle::reduce(&narrow, Reduce::new(Op::Sum).accumulate_in_f32(), 1).unwrap();
    assert_eq!(read(&out, "narrow"), bytemuck::cast_slice::<_, u8>(&wide));
}

#[test]
fn masks_and_complex_numbers_are_reduced() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    for (name, used, z) in [
        ("a", [1, 0, 0], [1.0f32, 2.0]),
        ("b", [0, 0, 1], [0.5, -4.0]),
        ("c", [1, 0, 0], [0.0, 0.0]),
    ] {
        write(&folder.join(name), &[("used", Dtype::Bool, &[3], &used)]);
        write(
            &folder.join(name.to_uppercase()),
            &[("z", Dtype::C64, &[1], bytemuck::cast_slice(&z))],
        );
    }
    for (op, expected) in [("max", [1, 0, 1]), ("sum", [1, 0, 1]), ("min", [0, 0, 0])] {
        json_lines(
            folder,
            &format!("sum a b c --output out --op {op} --ranks 3"),
        );
        assert_eq!(read(&folder.join("out"), "used"), expected, "{op}");
    }
    json_lines(folder, "sum A B C --output out --ranks 2");
    assert_eq!(
        read(&folder.join("out"), "z"),
        bytemuck::cast_slice::<f32, u8>(&[1.5, -2.0])
    );
    refused(
        folder,
        "sum a b --output out --op mean --ranks 1",
        "bool has no mean",
    );
    refused(
        folder,
        "sum A B --output out --op max --ranks 1",
        "complex f32 has no max",
    );
}

#[test]
fn bad_input_is_refused_and_the_output_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    write(&folder.join("a"), &[("w", Dtype::I32, &[2], &[0; 8])]);
    write(
        &folder.join("shape"),
        &[("w", Dtype::I32, &[1, 2], &[0; 8])],
    );
    write(
        &folder.join("more"),
        &[
            ("w", Dtype::I32, &[2], &[0; 8]),
            ("x", Dtype::F8E4M3, &[], &[0]),
        ],
    );
    std::fs::write(folder.join("out"), "earlier").unwrap();
    for (arguments, cause) in [
        (
            "a shape --output out",
            "tensor \"w\" is I32 [1, 2] in shape and I32 [2] in a",
        ),
        (
            "a more --output out",
            "more has a tensor \"x\" that a lacks",
        ),
        ("more a --output out", "a lacks the tensor \"x\" of more"),
        (
            "more --output out",
            "tensor \"x\": F8_E4M3 cannot be reduced",
        ),
        ("a gone --output out", "gone"),
        (
            "a a --op mean --output out",
            "tensor \"w\": i32 is an integer type",
        ),
        ("a a a --order hccl --output out", "3 leaves on 2 ranks"),
        ("a a --output ./a", "./a is the input"),
        ("a a --output .", "is a folder"),
        ("a a --output out/under", "out"),
    ] {
        for backend in ["threads", "shm"] {
            refused(
                folder,
                &format!("sum {arguments} --ranks 2 --backend {backend}"),
                cause,
            );
        }
    }
    assert_eq!(std::fs::read(folder.join("out")).unwrap(), b"earlier");
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 4);
}
