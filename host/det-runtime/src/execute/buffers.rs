//! The buffers of one call: this rank's own, and those of the ranks that share its memory.

use std::marker::PhantomData;

use shardwright_det_pipeline::Schedule;

use crate::Error;
use crate::local::{Area, Block, Span, Window};
use crate::protocol::{Agreed, Group, Roster};

/// One rank's three buffers.
#[derive(Clone, Copy)]
pub struct Spans {
    /// Its inputs, back to back.
    pub input: Span,
    pub output: Span,
    pub scratch: Span,
}

/// Where a buffer is, for another rank of the machine.
#[derive(Clone, Copy, Default)]
struct Location {
    handle: u64,
    len: u64,
}

/// What a rank posts with its call.
pub struct Addresses {
    scratch: u64,
    input: Location,
    output: Location,
}

impl Addresses {
    const BYTES: usize = size_of::<[u64; 5]>();

    pub fn encode(&self) -> [u64; 5] {
        let Self {
            scratch,
            input,
            output,
        } = *self;
        [scratch, input.handle, input.len, output.handle, output.len]
    }

    fn decode(bytes: &[u8]) -> Self {
        let [scratch, input, input_len, output, output_len] =
            bytemuck::pod_read_unaligned::<[u64; 5]>(bytes);
        Self {
            scratch,
            input: Location {
                handle: input,
                len: input_len,
            },
            output: Location {
                handle: output,
                len: output_len,
            },
        }
    }
}

/// The caller's buffers, borrowed for the whole call.
pub struct Buffers<'a> {
    pub input: Span,
    pub output: Span,
    is_in_place: bool,
    /// Of the input and the output, if the other ranks can reach both.
    locations: Option<[Location; 2]>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Buffers<'a> {
    pub fn new(group: &Group, input: Option<&'a [u8]>, output: &'a mut [u8]) -> Self {
        let is_in_place = input.is_none();
        let input = Span::reading(input.unwrap_or_default());
        let output = Span::writing(output);
        let locate = |span: Span| {
            Some(Location {
                handle: group.machine().locate(span)?,
                len: span.len() as u64,
            })
        };
        // A network must never be given a caller's memory, so a call that crosses one is staged.
        let locations = group
            .roster
            .is_all_local()
            .then(|| Some([locate(input)?, locate(output)?]));
        Self {
            input,
            output,
            is_in_place,
            locations: locations.flatten(),
            borrow: PhantomData,
        }
    }

    pub fn are_reachable(&self) -> bool {
        self.locations.is_some()
    }

    pub fn addresses(&self, scratch: &Block) -> Addresses {
        let [input, output] = self.locations.unwrap_or_default();
        Addresses {
            scratch: scratch.handle,
            input,
            output,
        }
    }

    pub fn check_lengths(&self, schedule: &Schedule<'_>, rank: u32) -> Result<(), Error> {
        let sizes = schedule.rank(rank)?.buffer_sizes();
        let size = schedule.job().reduction().dtype().size();
        let check = |what, given: Span, needed: u64| {
            Error::check_length(what, given.len() / size as usize, needed / size)
        };
        check(
            "input",
            self.input,
            sizes.input_bytes * u64::from(sizes.inputs),
        )?;
        check(
            if self.is_in_place { "buffer" } else { "output" },
            self.output,
            sizes.output_bytes,
        )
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
        let scratch_bytes = machine.scratch_bytes();
        let posted = (0..group.roster.local.len())
            .map(|member| Addresses::decode(agreed.posted_bytes(member, Addresses::BYTES)));
        self.spans.clear();
        // Widening moves a window, so all of that comes before any span is taken from one.
        for Addresses {
            scratch,
            input,
            output,
        } in posted.clone()
        {
            machine.widen(&mut self.internal, Area::Internal, scratch + scratch_bytes)?;
            if is_direct {
                let extent = (input.handle + input.len).max(output.handle + output.len);
                machine.widen(&mut self.buffers, Area::Buffers, extent)?;
            }
        }
        let buffer = |Location { handle, len }| match is_direct {
            true => machine.resolve(&self.buffers, Area::Buffers, handle, len),
            false => Span::EMPTY,
        };
        self.spans.extend(posted.map(
            |Addresses {
                 scratch,
                 input,
                 output,
             }| Spans {
                input: buffer(input).read_only(),
                output: buffer(output),
                scratch: machine.resolve(&self.internal, Area::Internal, scratch, scratch_bytes),
            },
        ));
        Ok(())
    }

    #[inline]
    pub fn spans(&self) -> &[Spans] {
        &self.spans
    }
}
