//! Views of a file, against the same steps on a matrix in memory.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_tensor_files::view::View;
use shardwright_tensor_files::{Catalog, Dtype, TensorFileWriter, TensorInfo, safetensors};

type Matrix = Vec<Vec<u8>>;

fn transposed(matrix: &Matrix) -> Matrix {
    (0..matrix[0].len())
        .map(|column| matrix.iter().map(|row| row[column]).collect())
        .collect()
}

proptest! {
    #![proptest_config(Config {
        cases: 64,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_view_reads_as_the_rearranged_matrix(
        rows in 1..8u8,
        columns in 1..8u8,
        steps in prop::collection::vec((0..3, any::<usize>()), 0..6),
    ) {
        let mut matrix: Matrix = (0..rows).map(|row| (0..columns).map(|column| row * 8 + column).collect()).collect();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("m.safetensors");
        let info = TensorInfo::new("m", Dtype::U8, &[rows.into(), columns.into()]).unwrap();
        let mut writer = TensorFileWriter::create(&path, [info]).unwrap();
        writer.append("m", &matrix.concat()).unwrap();
        writer.finish().unwrap();
        let mut catalog = Catalog::new(&path);
        safetensors::shards::read_alone(&mut catalog, &path).unwrap();
        let stored = catalog.finish().unwrap();

        let mut view = stored.views()["m"].clone();
        for (step, place) in steps {
            let first = place % matrix.len();
            let tail = view.slice(0, first as u64..view.rows()).unwrap();
            (view, matrix) = match step {
                0 => (view.transposed(), transposed(&matrix)),
                1 => (tail, matrix[first..].to_vec()),
                _ => (View::concat(&[tail, view]).unwrap(), [&matrix[first..], &matrix[..]].concat()),
            };
        }
        let mut bytes = vec![0; matrix.concat().len()];
        stored.derived([("v".into(), view)].into()).unwrap().load("v", Dtype::U8, &mut bytes).unwrap();
        prop_assert_eq!(bytes, matrix.concat());
    }
}
