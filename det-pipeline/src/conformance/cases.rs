//! The kit's jobs. Each takes the settings that it is there to try, and draws the others from the seed.

use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;

use super::oracle::{awkward_bits, push_bits, random};
use crate::{Collective, DType, Error, Form, Job, Op, Order, Partition, Reduction, Shape};

/// Enough for each kind of awkward value to come up many times.
const USUAL_ELEMENTS: u64 = 331;
/// More than fit in 16 bits, or in one block of a device's threads on each of many ranks.
const MANY_ELEMENTS: u64 = 70_001;

/// Owns what a [`Job`] borrows.
pub(super) struct Case {
    seed: u64,
    collective: Collective,
    reduction: Reduction,
    server_ends: Vec<u64>,
    count_ends: Vec<u64>,
    leaf_ends: Option<Vec<u64>>,
    order: Order,
    in_place: bool,
    form: Option<Form>,
    piece_cap: u64,
    alignment: u32,
    streams: u8,
}

impl Case {
    pub fn job(&self) -> Result<Job<'_>, Error> {
        let shape = Shape::from_ends(&self.server_ends)?;
        let counts = Partition::from_ends(&self.count_ends)?;
        let leaves = self.leaf_ends.as_deref().map(Partition::from_ends);
        Ok(Job {
            leaves: leaves.transpose()?,
            order: self.order,
            in_place: self.in_place,
            form: self.form,
            piece_cap: self.piece_cap,
            alignment: self.alignment,
            streams: self.streams,
            ..Job::new(self.collective, shape, self.reduction, counts)
        })
    }

    /// Some `elements` of a leaf. A job that only moves data has one leaf, which is its whole buffer.
    pub fn values(&self, leaf: u64, elements: Range<u64>) -> Vec<u8> {
        let dtype = self.reduction.dtype();
        let mut bytes = Vec::new();
        for index in elements {
            let bits = awkward_bits(dtype, self.seed.wrapping_add(leaf), index);
            push_bits(&mut bytes, dtype, bits);
        }
        bytes
    }
}

/// Every way to make equal servers of so many ranks, and up to two ways to make unequal ones.
pub(super) fn shapes(ranks: u32) -> Vec<Vec<u64>> {
    let ranks = u64::from(ranks);
    let sizes = (1..=ranks).filter(|&size| ranks.is_multiple_of(size));
    let equal = |size| (1..=ranks / size).map(|server| server * size).collect();
    let mut shapes: Vec<Vec<u64>> = sizes.map(equal).collect();
    shapes.extend((ranks >= 3).then(|| vec![1, ranks]));
    shapes.extend((ranks >= 5).then(|| vec![ranks - 3, ranks - 2, ranks]));
    shapes
}

fn reductions() -> impl Iterator<Item = Reduction> {
    let of_type = |&dtype| {
        let ops = Op::ALL.iter();
        ops.filter_map(move |&op| Reduction::new(dtype, op).ok())
    };
    DType::ALL.iter().flat_map(of_type).flat_map(|plain| {
        let wide = plain.accumulate_in_f32().ok().filter(|&wide| wide != plain);
        [plain].into_iter().chain(wide)
    })
}

/// What a case is there to try.
#[derive(Clone, Copy, Default)]
struct Wish {
    shape: Option<usize>,
    collective: Option<Collective>,
    reduction: Option<Reduction>,
    elements: Option<u64>,
    form: Option<Form>,
    in_place: Option<bool>,
    has_leaves: Option<bool>,
}

pub(super) fn all(shapes: &[Vec<u64>], seed: u64) -> Vec<Case> {
    let all_reduce = Wish {
        collective: Some(Collective::AllReduce),
        elements: Some(USUAL_ELEMENTS),
        ..Wish::default()
    };
    let mut wishes = Vec::new();
    for reduction in reductions() {
        // With several leaves a rank, even one or two ranks have a sum whose order shows.
        wishes.extend([false, true].map(|has_leaves| Wish {
            reduction: Some(reduction),
            has_leaves: Some(has_leaves),
            ..all_reduce
        }));
    }
    let mut dice = Dice { seed, rolls: 0 };
    for (shape, ends) in shapes.iter().enumerate() {
        let ranks = ends.last().copied().unwrap_or(1);
        for in_place in [false, true] {
            let on_shape = Wish {
                shape: Some(shape),
                in_place: Some(in_place),
                ..Wish::default()
            };
            wishes.extend(Form::ALL.iter().map(|&form| Wish {
                collective: Some(Collective::AllReduce),
                form: Some(form),
                ..on_shape
            }));
            wishes.extend(
                [Collective::ReduceScatter, Collective::AllGather].map(|collective| Wish {
                    collective: Some(collective),
                    form: Some(Form::Halving),
                    ..on_shape
                }),
            );
            let collectives = Collective::all(dice.below(ranks) as u32);
            wishes.extend(collectives.map(|collective| Wish {
                collective: Some(collective),
                ..on_shape
            }));
        }
    }
    wishes.extend([0, 1, MANY_ELEMENTS].map(|elements| Wish {
        elements: Some(elements),
        reduction: Some(Reduction::sum(DType::F32)),
        has_leaves: Some(false),
        ..all_reduce
    }));
    let cases = wishes.into_iter().map(|wish| dice.case(shapes, wish));
    cases.collect()
}

struct Dice {
    seed: u64,
    rolls: u64,
}

impl Dice {
    fn below(&mut self, bound: u64) -> u64 {
        self.rolls += 1;
        random(self.seed, self.rolls) % bound
    }

    fn one_in(&mut self, chances: u64) -> bool {
        self.below(chances) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u64) as usize]
    }

    /// The ends of so many runs of `total` items, of which some may be empty.
    fn ends(&mut self, total: u64, parts: u64) -> Vec<u64> {
        let mut ends: Vec<u64> = if self.one_in(2) {
            (1..parts).map(|part| total * part / parts).collect()
        } else {
            (1..parts).map(|_| self.below(total + 1)).collect()
        };
        ends.push(total);
        ends.sort_unstable();
        ends
    }

    fn case(&mut self, shapes: &[Vec<u64>], wish: Wish) -> Case {
        let any_shape = self.below(shapes.len() as u64) as usize;
        let server_ends = shapes[wish.shape.unwrap_or(any_shape)].clone();
        let ranks = server_ends.last().copied().unwrap_or(1);
        let collective = wish.collective.unwrap_or(Collective::AllReduce);
        // Integers add up alike in any order, so they would hide a regrouped tree.
        let floats = Vec::from_iter(reductions().filter(|how| how.dtype().is_float()));
        let reduction = match wish.reduction {
            Some(reduction) => reduction,
            None if !collective.reduces() => Reduction::sum(self.pick(DType::ALL)),
            None if self.one_in(2) => Reduction::sum(self.pick(&[DType::F32, DType::Bf16])),
            None => self.pick(&floats),
        };
        let lengths = [ranks - 1, 24 * ranks, 24 * ranks, 97, USUAL_ELEMENTS];
        let elements = wish.elements.unwrap_or(self.pick(&lengths).max(1));
        let parts = match collective {
            Collective::AllToAllV => ranks * ranks,
            _ => ranks,
        };
        let has_leaves = collective.reduces()
            && wish.in_place != Some(true)
            && wish.has_leaves.unwrap_or(self.one_in(2));
        let leaf_ends = has_leaves.then(|| {
            let leaves = 3 + self.below(3 * ranks);
            self.ends(leaves, ranks)
        });
        let is_equal = (1..)
            .zip(&server_ends)
            .all(|(n, &end)| end == n * server_ends[0]);
        let may_be_hccl = is_equal && !has_leaves && wish.reduction.is_none();
        let any_form = self.one_in(2).then(|| self.pick(Form::ALL));
        let piece_cap = (elements / ranks / 3).max(1) * reduction.dtype().size();
        Case {
            seed: self.below(u64::MAX),
            collective,
            reduction,
            server_ends,
            count_ends: self.ends(elements, parts),
            leaf_ends,
            order: if may_be_hccl && self.one_in(3) {
                Order::Hccl
            } else {
                Order::Canonical
            },
            in_place: wish.in_place.unwrap_or(self.one_in(2))
                && !has_leaves
                && !collective.is_all_to_all(),
            form: wish.form.or(any_form),
            piece_cap: if self.one_in(5) && elements < MANY_ELEMENTS {
                piece_cap
            } else {
                u64::MAX
            },
            alignment: self.pick(&[1, 1, 16, 64]),
            streams: self.pick(&[1, 2, 4]),
        }
    }
}
