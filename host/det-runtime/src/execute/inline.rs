//! The small all-reduce on one server.
//!
//! It takes well under a microsecond, so the two stages of its schedule are written out here, and
//! the data travels in the barrier's own cache lines.

use shardwright_det_pipeline::schedule::Step;
use shardwright_det_pipeline::{Access, DType, Form, Job, Reduction, Shape};

use super::{Executor, Pattern, Request};
use crate::kernels::{Source, Tree};
use crate::local::MAX_POSTED_BYTES;
use crate::protocol::{Description, Kind, Roster, Route};
use crate::{ElementType, Error, Reduce};

/// The tree over all ranks, or nothing if they are on several servers.
pub struct InlineSum(Vec<Source>);

// SAFETY: the pointers are only followed within the call that stored them.
unsafe impl Send for InlineSum {}

impl InlineSum {
    pub fn new(roster: &Roster) -> Self {
        let shape = Some(roster.shape()).filter(|shape| shape.servers() == 1);
        Self(shape.and_then(tree_over).unwrap_or_default())
    }
}

fn tree_over(shape: Shape<'_>) -> Option<Vec<Source>> {
    let job = Job::all_reduce(shape, Reduction::sum(DType::U8), 1).with_form(Form::Small);
    let schedule = job.schedule(Access::ScratchOnly).ok()?;
    schedule.rank(0).ok()?.stage(1).find_map(|step| match step {
        Step::Reduce { operands, .. } => Some(
            operands
                .map(|operand| Source {
                    start: std::ptr::null(),
                    merges: operand.merges,
                })
                .collect(),
        ),
        _ => None,
    })
}

impl Executor {
    /// Runs an all-reduce of one leaf a rank; with no `input`, in place. The buffers hold whole
    /// elements.
    #[inline(always)]
    pub fn all_reduce(
        &mut self,
        element: ElementType,
        how: Reduce,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let leaf = input.unwrap_or(output);
        let part = element.part();
        let len = leaf.len() / part.size() as usize;
        let sources = &mut self.inline.0[..];
        let is_small =
            !sources.is_empty() && leaf.len() <= MAX_POSTED_BYTES && leaf.len() == output.len();
        let reduction = element
            .reduce_parts(how)
            .ok()
            .and_then(|how| how.of(part).ok());
        let Some(reduction) = reduction.filter(|_| is_small) else {
            let request = Request::new(Pattern::AllReduce { len: len as u64 }, element, how);
            return match request {
                Ok(request) if self.can_carry(&request, leaf.len(), output.len()) => {
                    self.carry(request, input, output)
                }
                request => self.run(request, input, output),
            };
        };
        let group = &self.endpoint.group;
        group.check_usable()?;
        let me = group.roster.own_index();
        let simd = group.options().simd;
        let description = Description {
            how,
            ..Description::new(Kind::AllReduce, element, leaf.len() as u64 / element.size())
        };
        let agreed = self
            .endpoint
            .agree(description.encode(Route::Inline), leaf)?;
        for (member, source) in sources.iter_mut().enumerate() {
            source.start = agreed.posted_bytes(member, output.len()).as_ptr();
        }
        let target = output.as_mut_ptr();
        // The others are reading our copy, so the original is the one that is surely in our cache.
        sources[me].start = input.map_or(target, <[u8]>::as_ptr);
        let finish = Some(sources.len() as u64);
        // SAFETY: the sources are a schedule's tree. Each has as many bytes as `output`, which is
        // ours alone, and posted bytes stay untouched while `agreed` borrows the barrier.
        unsafe {
            simd.reduce(&Tree {
                reduction,
                source_dtype: part,
                finish,
                sources,
                targets: &[target],
                len,
            })
        };
        Ok(())
    }
}
