//! Small sums modelled on faults reported against other libraries.

use shardwright_det_pipeline::{DType, Form, Job, Order, Partition, Reduction, Shape};

use crate::cluster::{run_dealt, run_leaves};
use crate::oracle::{rounded, to_bytes};

/// B + 1 rounds to B in f32.
const B: f64 = 16_777_216.0;
const SUM: Reduction = Reduction::sum(DType::F32);

fn leaves(dtype: DType, values: &[f64], len: usize) -> Vec<Vec<u64>> {
    values
        .iter()
        .map(|&x| vec![rounded(dtype, x); len])
        .collect()
}

fn filled(dtype: DType, x: f64, len: usize) -> Vec<u8> {
    to_bytes(dtype, &vec![rounded(dtype, x); len])
}

fn assert_sum(shape: Shape<'_>, reduction: Reduction, order: Order, values: &[f64], expected: f64) {
    let dtype = reduction.dtype();
    for &form in Form::ALL {
        let job = Job::all_reduce(shape, reduction, 9)
            .with_order(order)
            .with_form(form);
        let sums = run_leaves(job, &leaves(dtype, values, 9));
        assert_eq!(
            sums,
            vec![filled(dtype, expected, 9); values.len()],
            "{shape:?} {form:?}"
        );
    }
}

#[test]
fn position_and_length_do_not_matter() {
    let shape = Shape::new(2, 2).unwrap();
    for len in [1, 3, 4, 5, 4099] {
        let (leaves, ones) = (
            leaves(DType::F32, &[B, 1.0, 1.0, -B], len),
            filled(DType::F32, 1.0, len),
        );
        for cap in [512, 4000, u64::MAX] {
            let all_reduce = Job::all_reduce(shape, SUM, len as u64).with_scratch_cap(cap);
            assert_eq!(run_leaves(all_reduce, &leaves), vec![ones.clone(); 4]);
            let scatter = Job::reduce_scatter(shape, SUM, Partition::even(len as u64, 4).unwrap());
            assert_eq!(
                run_leaves(scatter.with_scratch_cap(cap), &leaves).concat(),
                ones
            );
        }
    }
}

#[test]
fn placement_does_not_matter() {
    let eight = [B, 1.0, -B, 1.0, 1.0, 1.0, 1.0, 1.0];
    for servers in [&[8][..], &[4, 8], &[2, 4, 6, 8], &[3, 8]] {
        assert_sum(
            Shape::from_ends(servers).unwrap(),
            SUM,
            Order::Canonical,
            &eight,
            5.0,
        );
    }
    let six = [B, 1.0, 1.0, -B, 1.0, 1.0];
    let (two_by_three, three_by_two) = (Shape::new(2, 3).unwrap(), Shape::new(3, 2).unwrap());
    assert_sum(two_by_three, SUM, Order::Canonical, &six, 3.0);
    assert_sum(three_by_two, SUM, Order::Hccl, &six, 3.0);
    assert_sum(two_by_three, SUM, Order::Hccl, &six, 2.0);
}

#[test]
fn world_size_does_not_matter_when_the_leaves_are_fixed() {
    let gradients = leaves(DType::F32, &[B, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, -B], 2);
    for ranks in 1..=10 {
        let job = Job::all_reduce(Shape::new(1, ranks).unwrap(), SUM, 2);
        let sums = run_dealt(job, Partition::even(8, ranks).unwrap(), &gradients);
        assert_eq!(sums, vec![filled(DType::F32, 5.0, 2); ranks as usize]);
    }
}

#[test]
fn narrow_inputs_accumulate_wide() {
    let narrow = Reduction::sum(DType::Bf16);
    let wide = narrow.accumulate_in_f32().unwrap();
    let values = [256.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0];
    assert_sum(
        Shape::new(2, 4).unwrap(),
        narrow,
        Order::Canonical,
        &values,
        262.0,
    );
    assert_sum(
        Shape::new(2, 4).unwrap(),
        wide,
        Order::Canonical,
        &values,
        264.0,
    );
    assert_sum(
        Shape::new(2, 2).unwrap(),
        wide,
        Order::Canonical,
        &[256.0, 1.0, 1.0, 0.0],
        258.0,
    );

    let crossing = |reduction| {
        let job = Job::reduce_scatter(
            Shape::new(2, 2).unwrap(),
            reduction,
            Partition::even(400, 4).unwrap(),
        );
        job.lower()
            .unwrap()
            .rank(0)
            .unwrap()
            .traffic()
            .between_servers_bytes
    };
    assert_eq!((crossing(narrow), crossing(wide)), (200, 400));
}
