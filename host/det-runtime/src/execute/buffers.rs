//! The buffers of one call: this rank's own, and those of the ranks that share its memory.

use std::marker::PhantomData;

use shardwright_det_pipeline::Schedule;

use crate::Error;
use crate::local::{Area, Block, Location, Span, Window};
use crate::protocol::{Agreed, Group, Roster};

/// One rank's three buffers.
#[derive(Clone, Copy)]
pub struct Spans {
    /// Its inputs, back to back.
    pub input: Span,
    pub output: Span,
    pub scratch: Span,
}

/// What a rank posts with its call. Others may write to its scratch, and never to its input.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Addresses {
    scratch: u64,
    input: Location,
    output: Location,
    /// Not zero if others may write to the output.
    is_writable: u64,
}

// SAFETY: it holds nothing but `u64`s, so it has no padding and any bits are valid.
unsafe impl bytemuck::Zeroable for Addresses {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Addresses {}

/// The caller's buffers, borrowed for the whole call.
pub struct Buffers<'a> {
    pub input: Span,
    pub output: Span,
    is_in_place: bool,
    is_pushed_to: bool,
    /// Of the input and the output, if the other ranks can reach both.
    locations: Option<[Location; 2]>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Buffers<'a> {
    /// `is_pushed_to` says whether, on the direct route, other ranks would write to the output.
    pub fn new(
        group: &Group,
        input: Option<&'a [u8]>,
        output: &'a mut [u8],
        is_pushed_to: bool,
    ) -> Self {
        let is_in_place = input.is_none();
        let input = Span::reading(input.unwrap_or_default());
        let output = Span::writing(output);
        let locate = || {
            let (output, is_writable) = group.machine().locate(output)?;
            let (input, _) = group.machine().locate(input)?;
            (is_writable || !is_pushed_to).then_some([input, output])
        };
        // A network must never be given a caller's memory, so a call that crosses one is staged.
        let locations = group.roster.is_all_local().then(locate).flatten();
        Self {
            input,
            output,
            is_in_place,
            is_pushed_to,
            locations,
            borrow: PhantomData,
        }
    }

    pub fn are_reachable(&self) -> bool {
        self.locations.is_some()
    }

    /// What other ranks are allowed to write to.
    pub fn writable_by_others(&self) -> Span {
        match self.locations {
            Some(_) if self.is_pushed_to => self.output,
            _ => Span::EMPTY,
        }
    }

    pub fn addresses(&self, scratch: &Block) -> Addresses {
        let [input, output] = self.locations.unwrap_or_default();
        Addresses {
            scratch: scratch.handle,
            input,
            output,
            is_writable: self.is_pushed_to.into(),
        }
    }

    pub fn check_lengths(&self, schedule: &Schedule<'_>, rank: u32) -> Result<(), Error> {
        let sizes = schedule.rank(rank)?.buffer_sizes();
        let size = schedule.job().reduction().dtype().size();
        let check = |what, given: Span, needed: u64| {
            Error::check_length(what, given.len() / size as usize, needed / size)
        };
        let input_bytes = sizes.input_bytes * u64::from(sizes.inputs);
        check("input", self.input, input_bytes)?;
        let what = if self.is_in_place { "buffer" } else { "output" };
        check(what, self.output, sizes.output_bytes)
    }
}

/// The buffers that the members of the shared state posted with the current call.
pub struct Neighbours {
    spans: Vec<Spans>,
    internal: Window,
    buffers: Window,
}

impl Neighbours {
    pub fn new(roster: &Roster) -> Self {
        Self {
            spans: Vec::with_capacity(roster.local.len()),
            internal: Window::default(),
            buffers: Window::default(),
        }
    }

    /// Finds every member's scratch and, if the call `is_direct`, its input and output.
    pub fn find(
        &mut self,
        agreed: &Agreed<'_>,
        group: &Group,
        is_direct: bool,
    ) -> Result<(), Error> {
        let machine = group.machine();
        let len = machine.scratch_bytes();
        let members = 0..group.roster.local.len();
        let posted = members
            .map(|member| agreed.posted_bytes(member, size_of::<Addresses>()))
            .map(bytemuck::pod_read_unaligned::<Addresses>);
        self.spans.clear();
        // Widening moves a window, so all of that comes before any span is taken from one.
        for rank in posted.clone() {
            machine.widen(&mut self.internal, Area::Internal, rank.scratch + len)?;
            for buffer in [rank.input, rank.output].into_iter().filter(|_| is_direct) {
                machine.widen(&mut self.buffers, Area::Buffers, buffer.handle + buffer.len)?;
            }
        }
        let buffer = |location, is_writable| match is_direct {
            true if is_writable => machine.resolve(&self.buffers, location),
            true => machine.resolve(&self.buffers, location).read_only(),
            false => Span::EMPTY,
        };
        let scratch = |handle| machine.resolve(&self.internal, Location { handle, len });
        self.spans.extend(posted.map(|rank| Spans {
            input: buffer(rank.input, false),
            output: buffer(rank.output, rank.is_writable != 0),
            scratch: scratch(rank.scratch),
        }));
        Ok(())
    }

    #[inline]
    pub fn spans(&self) -> &[Spans] {
        &self.spans
    }
}
