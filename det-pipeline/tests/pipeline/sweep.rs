//! The verifier on every collective, order and form, over a grid of shapes.

use shardwright_det_pipeline::{Access, DType, Form, Job, Order, Partition, Reduction, Shape};

/// Returns how many schedules it proved.
fn prove_all(servers: u32, devices: u32) -> usize {
    let shape = Shape::new(servers, devices).unwrap();
    let (ranks, sum) = (shape.ranks(), Reduction::sum(DType::F32));
    let elements = 2 * u64::from(ranks) - 1;
    let counts = Partition::even(elements, ranks).unwrap();
    let mut jobs = vec![
        Job::all_gather(shape, DType::F32, counts).with_form(Form::Serial),
        Job::all_gather(shape, DType::F32, counts).with_form(Form::Halving),
        Job::broadcast(shape, DType::F32, elements, ranks / 2),
        Job::gather(shape, DType::F32, counts, ranks / 2),
        Job::scatter(shape, DType::F32, counts, ranks / 2),
    ];
    for &order in Order::ALL {
        jobs.extend(Form::ALL.iter().map(|&form| {
            Job::all_reduce(shape, sum, elements)
                .with_order(order)
                .with_form(form)
        }));
        jobs.push(
            Job::reduce_scatter(shape, sum, counts)
                .with_order(order)
                .with_form(Form::Halving),
        );
        for job in [
            Job::reduce_scatter(shape, sum, counts),
            Job::reduce(shape, sum, elements, ranks / 2),
        ] {
            jobs.extend(
                [Form::Serial, Form::Pipelined].map(|form| job.with_order(order).with_form(form)),
            );
        }
    }
    let mut proved = 0;
    for job in jobs
        .into_iter()
        .flat_map(|job| [job, job.with_in_place(true)])
        .chain([Job::all_to_all(shape, DType::F32, counts)])
    {
        let shared = [Access::Everything, Access::ScratchOnly]
            .map(|access| job.schedule(access).unwrap().list().verify());
        let lowered = job.lower().unwrap();
        let fused = lowered.list_fused(0..ranks, usize::MAX).verify();
        for verdict in shared.into_iter().chain([lowered.list().verify(), fused]) {
            verdict.unwrap_or_else(|flaw| panic!("{flaw}\nin {job:?}"));
            proved += 1;
        }
    }
    proved
}

#[test]
fn the_verifier_accepts_small_shapes() {
    let grid = (1..=4).flat_map(|servers| (1..=7).map(move |devices| (servers, devices)));
    for (servers, devices) in grid.chain([(2, 16), (7, 3), (12, 1)]) {
        prove_all(servers, devices);
    }
}

#[test]
#[ignore = "takes minutes: `cargo xtask sweep`"]
fn the_verifier_accepts_all_shapes_to_12_by_16_and_64_by_8() {
    let grid = (1..=12).flat_map(|servers| (1..=16).map(move |devices| (servers, devices)));
    let proved: usize = grid
        .chain([(64, 8)])
        .map(|(servers, devices)| prove_all(servers, devices))
        .sum();
    println!("proved {proved} schedules");
}
