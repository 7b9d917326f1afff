//! Fitting recovers the profile that made the runs.

use shardwright_cost_model::{Architecture, Constant, Framework, Job, Profile, Run, Space};
use shardwright_topology::Seconds;

use crate::models::on_h100;
use crate::{assert_near, changed};

const TRUTH: [(Constant, f64); 4] = [
    (Constant::MatmulEfficiency, 0.7),
    (Constant::LayerLaunchUs, 4000.0),
    (Constant::ActivationFactor, 1.9),
    (Constant::GradientBytes, 6.0),
];

fn runs() -> Vec<Run> {
    let truth = TRUTH
        .iter()
        .fold(Profile::textbook(), |profile, &(constant, value)| {
            profile.with(constant, value).unwrap()
        });
    let planner = on_h100(
        Architecture::dense(16, 4096, 32, 11_008, 32_000),
        Job::bf16(16, 2048, 64),
    )
    .with_profile(&truth);
    let mut runs = Vec::new();
    planner.for_each_layout(
        &changed(Space::untuned(), |space| space.cp = Some(1)),
        |estimate| {
            runs.push(changed(Run::unmeasured(planner, estimate.layout), |run| {
                run.step_time = Some(estimate.time.total());
                run.peak_memory = Some(estimate.memory.total());
                run.fitted = Some(estimate.fits());
            }));
        },
    );
    runs.into_iter().step_by(13).collect()
}

#[test]
fn the_constants_come_back_despite_stray_runs() {
    let mut runs = runs();
    runs.iter_mut()
        .step_by(10)
        .for_each(|run| run.step_time = run.step_time.map(|time| Seconds(5.0 * time.0)));
    let others = Constant::ALL
        .iter()
        .filter(|&&constant| TRUTH.iter().all(|truth| truth.0 != constant));
    let narrow = Profile::textbook().calibrate(&runs, &others.copied().collect::<Vec<_>>());
    TRUTH
        .iter()
        .for_each(|&(constant, value)| assert_near(narrow.get(constant), value, 0.03));

    let fitted = Profile::textbook().calibrate(&runs, &[]);
    // No run has experts or fp8.
    for unseen in [Constant::ExpertLaunchUs, Constant::Fp8Efficiency] {
        assert_eq!(fitted.get(unseen), Profile::textbook().get(unseen));
    }
    #[cfg(feature = "alloc")]
    {
        let (before, after) = (Profile::textbook().accuracy(&runs), fitted.accuracy(&runs));
        assert!(
            before.time_median > Some(0.15) && before.memory_median > Some(0.15),
            "{before:?}"
        );
        assert!(
            after.time_median < Some(0.02)
                && after.memory_median < Some(0.02)
                && after.judged_rightly > Some(0.97),
            "{after:?}"
        );
    }
}

#[test]
fn held_constants_and_empty_tables_change_nothing() {
    let start = Profile::textbook();
    let fitted = start.calibrate(&runs()[..12], &[Constant::GradientBytes]);
    assert!(fitted != start && fitted.get(Constant::GradientBytes) == 4.0);
    assert_eq!(start.calibrate(&[], &[]), start);
}

#[test]
fn profiles_stay_within_their_ranges() {
    for profile in Framework::ALL
        .iter()
        .map(|&framework| Profile::of(framework))
    {
        assert!(
            Constant::ALL
                .iter()
                .all(|&constant| constant.range().contains(&profile.get(constant)))
        );
    }
    assert_eq!(Constant::ALL.len(), 24);
    assert!(
        Profile::default()
            .with(Constant::LayerOverlap, f64::NAN)
            .is_err()
    );
}
