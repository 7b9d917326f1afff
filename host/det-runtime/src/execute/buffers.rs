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
pub struct Addresses {
    scratch: u64,
    input: Location,
    output: Location,
}

impl Addresses {
    const BYTES: usize = size_of::<[u64; 6]>();

    pub fn encode(&self) -> [u64; 6] {
        let Self {
            scratch,
            input,
            output,
        } = *self;
        [
            scratch,
            input.handle,
            input.len,
            output.handle,
            output.len,
            output.is_writable.into(),
        ]
    }

    fn decode(bytes: &[u8]) -> Self {
        let [scratch, input, input_len, output, output_len, is_writable] =
            bytemuck::pod_read_unaligned::<[u64; 6]>(bytes);
        Self {
            scratch,
            input: Location {
                handle: input,
                len: input_len,
                is_writable: false,
            },
            output: Location {
                handle: output,
                len: output_len,
                is_writable: is_writable != 0,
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
            let machine = group.machine();
            let output = machine
                .locate(output)
                .filter(|output| output.is_writable || !is_pushed_to)?;
            Some([
                machine.locate(input)?,
                Location {
                    is_writable: is_pushed_to,
                    ..output
                },
            ])
        };
        // A network must never be given a caller's memory, so a call that crosses one is staged.
        let locations = group.roster.is_all_local().then(locate).flatten();
        Self {
            input,
            output,
            is_in_place,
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
            Some([_, output]) if output.is_writable => self.output,
            _ => Span::EMPTY,
        }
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
        let len = machine.scratch_bytes();
        let members = 0..group.roster.local.len();
        let posted =
            members.map(|member| Addresses::decode(agreed.posted_bytes(member, Addresses::BYTES)));
        self.spans.clear();
        // Widening moves a window, so all of that comes before any span is taken from one.
        for rank in posted.clone() {
            machine.widen(&mut self.internal, Area::Internal, rank.scratch + len)?;
            for buffer in [rank.input, rank.output].into_iter().filter(|_| is_direct) {
                machine.widen(&mut self.buffers, Area::Buffers, buffer.handle + buffer.len)?;
            }
        }
        let buffer = |location| {
            if is_direct {
                machine.resolve(&self.buffers, location)
            } else {
                Span::EMPTY
            }
        };
        let scratch = |handle| {
            machine.resolve(
                &self.internal,
                Location {
                    handle,
                    len,
                    is_writable: true,
                },
            )
        };
        self.spans.extend(posted.map(|rank| Spans {
            input: buffer(rank.input),
            output: buffer(rank.output),
            scratch: scratch(rank.scratch),
        }));
        Ok(())
    }

    #[inline]
    pub fn spans(&self) -> &[Spans] {
        &self.spans
    }
}
