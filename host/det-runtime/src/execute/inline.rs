//! The small reduction on one server.
//!
//! It takes well under a microsecond, so the two stages of its schedule are written out here, and
//! the data travels in the barrier's own cache lines.

use std::ops::Range;

use shardwright_det_pipeline::schedule::{Operand, Step};
use shardwright_det_pipeline::{Access, DType, Form, Job, Reduction, Shape};

use crate::Error;
use crate::kernels::{Source, Tree};
use crate::protocol::{Call, Endpoint, Roster};

/// The tree over all ranks, or nothing if they are on several servers.
pub struct InlineSum(Vec<Source>);

fn tree_over(shape: Shape<'_>) -> Option<Vec<Source>> {
    let job = Job::all_reduce(shape, Reduction::sum(DType::U8), 1).with_form(Form::Small);
    let schedule = job.schedule(Access::ScratchOnly).ok()?;
    let source = |operand: Operand| Source::new(std::ptr::null(), operand.merges);
    schedule.rank(0).ok()?.stage(1).find_map(|step| match step {
        Step::Reduce { operands, .. } => Some(operands.map(source).collect()),
        _ => None,
    })
}

impl InlineSum {
    pub fn new(roster: &Roster) -> Self {
        let shape = Some(roster.shape()).filter(|shape| shape.servers() == 1);
        Self(shape.and_then(tree_over).unwrap_or_default())
    }

    pub fn is_available(&self) -> bool {
        !self.0.is_empty()
    }

    /// Runs the reduction that `call` describes, of a leaf that a rank can post. The `wanted` bytes of the result fill
    /// the output or, with no `input`, go to their place in it.
    #[inline(always)]
    pub fn run(
        &mut self,
        endpoint: &mut Endpoint,
        call: Call,
        reduction: Reduction,
        input: Option<&[u8]>,
        output: &mut [u8],
        wanted: Range<usize>,
    ) -> Result<(), Error> {
        let leaf = input.unwrap_or(output);
        let bytes = leaf.len();
        endpoint.group.check_usable()?;
        let me = endpoint.group.roster.own_index();
        let simd = endpoint.group.options().simd;
        let agreed = endpoint.agree(call, leaf)?;
        let sources = &mut self.0[..];
        for (member, source) in sources.iter_mut().enumerate() {
            source.start = agreed.posted_bytes(member, bytes)[wanted.clone()].as_ptr();
        }
        let output = match input {
            Some(_) => output,
            None => &mut output[wanted.clone()],
        };
        assert_eq!(output.len(), wanted.len());
        let target = output.as_mut_ptr();
        // The others are reading our copy, so the original is the one that is surely in our cache.
        sources[me].start = input.map_or(target, |input| input[wanted].as_ptr());
        let tree = Tree {
            reduction,
            source_dtype: reduction.dtype(),
            finish: Some(sources.len() as u64),
            sources,
            targets: &[target],
            len: output.len() / reduction.dtype().size() as usize,
        };
        // SAFETY: the sources are a schedule's tree. Each has as many bytes as `output`, which is
        // ours alone, and posted bytes stay untouched while `agreed` borrows the barrier.
        unsafe { simd.reduce(&tree) };
        Ok(())
    }
}
