//! What is checked: rounds, each on a communicator of its own, of several cases.

use hccl_sys::schedule::Queueing;
use shardwright_det_pipeline::DType;

use super::Args;
use super::inputs::Values;

const TYPES: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];

#[derive(Clone, Copy)]
pub struct Case {
    pub values: Values,
    pub dtype: DType,
    pub elements: u64,
    pub queueing: Queueing,
    pub repeats: u32,
}

pub struct Round {
    pub name: &'static str,
    /// HCCL's operator retry; `None` leaves it to the environment.
    pub retry: Option<bool>,
    pub cases: Vec<Case>,
}

pub fn rounds(args: &Args) -> Vec<Round> {
    let case = |values, dtype, elements| Case {
        values,
        dtype,
        elements,
        queueing: Queueing::default(),
        repeats: args.repeats,
    };
    let each_size = |dtype| {
        args.elements
            .iter()
            .map(move |&elements| case(Values::Ordinary, dtype, elements.into()))
    };
    let queued = |queueing| each_size(DType::F32).map(move |case| Case { queueing, ..case });
    let special = [Values::Overflowing, Values::WithNans]
        .into_iter()
        .flat_map(|values| TYPES.map(|dtype| case(values, dtype, 4096)));
    let usual = TYPES
        .into_iter()
        .flat_map(each_size)
        .chain(special)
        .chain(queued(Queueing::ByDistance));
    let large = Case {
        repeats: 1,
        ..case(
            Values::Ordinary,
            DType::F32,
            u64::from(args.large_mib) << 18,
        )
    };
    let round = |name, retry, cases| Round { name, retry, cases };
    let mut rounds = vec![
        round("as configured", None, usual.collect()),
        round(
            "retry on",
            Some(true),
            queued(Queueing::Collectives)
                .chain(queued(Queueing::ByDistance))
                .collect(),
        ),
        // One batch for each exchange would deadlock with retry on.
        round(
            "retry off",
            Some(false),
            queued(Queueing::OneBatch).collect(),
        ),
    ];
    rounds.extend((large.elements > 0).then(|| round("large", None, vec![large])));
    rounds
}
