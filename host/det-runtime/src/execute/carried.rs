//! The small reduction between servers, whose data travels with the agreement.
//!
//! Ranks post their inputs at the agreement's first barrier. The first rank of each server runs the
//! doubling schedule on those copies, packing each round's messages behind its verdict, and posts the
//! result at the second barrier. That schedule is the same for every length and type, so it is read once.

use std::ops::Range;

use shardwright_det_pipeline::schedule::Step;
use shardwright_det_pipeline::{Buffer, Reduction, Region};

use crate::kernels::{Source, Tree};
use crate::local::MAX_POSTED_BYTES;
use crate::protocol::{Call, Endpoint, Negotiation, Roster, doubling_of_one_byte};
use crate::{Error, Simd};

/// Where the whole buffer, or a partial sum of it, lies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// What this member of the server has posted.
    Input(usize),
    Slot(usize),
    Result,
}

enum Task {
    Add {
        operands: Vec<(Place, u8)>,
        target: Place,
    },
    Swap {
        sends: Vec<Place>,
        receives: Vec<Place>,
    },
}

/// What a server's first rank does, and its private memory. The others' is empty.
#[derive(Default)]
pub struct CarriedSum {
    tasks: Vec<Task>,
    /// The result, and then the slots. The result reaches the caller only once all are known to agree.
    memory: Vec<u8>,
    sources: Vec<Source>,
}

impl CarriedSum {
    pub fn new(roster: &Roster) -> Self {
        if roster.is_all_local() || roster.own_index() > 0 {
            return Self::default();
        }
        let schedule = doubling_of_one_byte(roster.shape());
        let steps = schedule.rank(roster.rank).expect("a member");
        let place = |rank: u32, region: Region| match region.buffer {
            Buffer::Input(_) => Place::Input((rank - roster.rank) as usize),
            Buffer::Scratch => Place::Slot(region.start as usize),
            Buffer::Output => Place::Result,
        };
        let mut tasks = Vec::new();
        for stage in 0..schedule.stage_count() {
            let (mut sends, mut receives) = (Vec::new(), Vec::new());
            for step in steps.stage(stage) {
                match step {
                    Step::Send { source, .. } => sends.push(place(roster.rank, source)),
                    Step::Receive { target, .. } => receives.push(place(roster.rank, target)),
                    Step::Reduce {
                        target, operands, ..
                    } => tasks.push(Task::Add {
                        operands: operands
                            .map(|operand| (place(operand.rank, operand.region), operand.merges))
                            .collect(),
                        target: place(roster.rank, target),
                    }),
                    Step::Copy { .. } => unreachable!("only the other ranks copy the result"),
                }
            }
            if sends.len() + receives.len() > 0 {
                tasks.push(Task::Swap { sends, receives });
            }
        }
        Self {
            tasks,
            memory: vec![0; (1 + schedule.scratch_bytes() as usize) * MAX_POSTED_BYTES],
            // A sum is of a server's ranks, or of at most 64 subtrees from each partner.
            sources: Vec::with_capacity(roster.local.len().max(128)),
        }
    }

    /// As [`InlineSum::run`](super::inline::InlineSum::run). Every server adds the whole buffer.
    pub fn run(
        &mut self,
        endpoint: &mut Endpoint,
        call: Call,
        reduction: Reduction,
        input: Option<&[u8]>,
        output: &mut [u8],
        wanted: Range<usize>,
    ) -> Result<(), Error> {
        endpoint.group.check_usable()?;
        let ranks = endpoint.group.roster.ranks();
        let simd = endpoint.group.options().simd;
        let leaf = input.unwrap_or(output);
        let bytes = leaf.len();
        let mut negotiation = endpoint.negotiate(call, leaf)?;
        if negotiation.is_unanimous() {
            self.run_tasks(&mut negotiation, reduction, bytes, ranks, simd)?;
        }
        let agreed = negotiation.close(self.memory.get(..bytes).unwrap_or_default())?;
        let target = match input {
            Some(_) => output,
            None => &mut output[wanted.clone()],
        };
        target.copy_from_slice(&agreed.posted_bytes(0, bytes)[wanted]);
        Ok(())
    }

    /// Runs the tasks, until they end or some rank turns out to disagree.
    fn run_tasks(
        &mut self,
        negotiation: &mut Negotiation<'_>,
        reduction: Reduction,
        bytes: usize,
        ranks: u32,
        simd: Simd,
    ) -> Result<(), Error> {
        let memory = &mut self.memory;
        let len = bytes / reduction.dtype().size() as usize;
        let slot_bytes = len * reduction.partial_dtype().size() as usize;
        let range = |place| -> Range<usize> {
            match place {
                Place::Slot(index) => (1 + index) * slot_bytes..(2 + index) * slot_bytes,
                Place::Result => 0..bytes,
                Place::Input(_) => unreachable!("inputs are only added"),
            }
        };
        assert!(slot_bytes <= MAX_POSTED_BYTES);
        for task in &self.tasks {
            match task {
                Task::Swap { sends, receives } => {
                    let pack = |message: &mut Vec<u8>| {
                        sends
                            .iter()
                            .for_each(|&place| message.extend(&memory[range(place)]))
                    };
                    let Some(mut received) = negotiation.swap(pack)? else {
                        break;
                    };
                    for target in receives.iter().map(|&place| range(place)) {
                        let arrived = received
                            .split_off(..target.len())
                            .expect("room for a round's subtrees");
                        memory[target].copy_from_slice(arrived);
                    }
                }
                Task::Add { operands, target } => {
                    let own = memory.as_mut_ptr();
                    let start = |place| match place {
                        Place::Input(member) => negotiation.posted_bytes(member, bytes).as_ptr(),
                        _ => own.wrapping_add(range(place).start),
                    };
                    let source = |&(place, merges): &_| Source::new(start(place), merges);
                    self.sources.clear();
                    self.sources.extend(operands.iter().map(source));
                    let adds_inputs = matches!(operands[0].0, Place::Input(_));
                    let tree = Tree {
                        reduction,
                        source_dtype: if adds_inputs {
                            reduction.dtype()
                        } else {
                            reduction.partial_dtype()
                        },
                        finish: (*target == Place::Result).then_some(ranks.into()),
                        sources: &self.sources,
                        targets: &[own.wrapping_add(range(*target).start)],
                        len,
                    };
                    // SAFETY: the sources are a schedule's tree, and its target is one of them or apart from
                    // all. `memory` is ours alone and has room for every slot, as none is longer than
                    // asserted above. Posted bytes stay untouched while the negotiation is open.
                    unsafe { simd.reduce(&tree) };
                }
            }
        }
        Ok(())
    }
}
