//! Turning the steps of one stage into copies, kernel calls and messages.

use std::marker::PhantomData;
use std::ptr;

use shardwright_det_pipeline::schedule::{Publish, Step};
use shardwright_det_pipeline::{
    Access, Buffer, DType, Form, Job, Reduction, Region, Schedule, Shape,
};

use super::fault::Fault;
use super::{Endpoint, Neighbours};
use crate::Error;
use crate::kernels::{Source, Tree};

/// The caller's buffers, checked against a schedule.
pub struct Buffers<'a> {
    own: Addresses,
    /// The size of one partial sum, which is the same on all ranks that have several.
    input_bytes: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

#[derive(Clone, Copy)]
struct Addresses {
    input: *mut u8,
    output: *mut u8,
}

impl<'a> Buffers<'a> {
    pub fn new(
        schedule: &Schedule<'_>,
        rank: u32,
        input: Option<&'a [u8]>,
        output: &'a mut [u8],
    ) -> Result<Self, Error> {
        let (sizes, size) = (
            schedule.rank(rank)?.buffer_sizes(),
            schedule.job().reduction().dtype().size(),
        );
        let check = |what, given: usize, needed: u64| {
            Error::unless_length(what, given / size as usize, needed / size)
        };
        check(
            "input",
            input.map_or(0, <[u8]>::len),
            sizes.input_bytes * u64::from(sizes.inputs),
        )?;
        check(
            if input.is_some() { "output" } else { "buffer" },
            output.len(),
            sizes.output_bytes,
        )?;
        let own = Addresses {
            input: input.unwrap_or_default().as_ptr().cast_mut(),
            output: output.as_mut_ptr(),
        };
        Ok(Self {
            own,
            input_bytes: sizes.input_bytes as usize,
            borrow: PhantomData,
        })
    }
}

/// Lists that calls reuse, sized at the start so that none allocates.
pub struct Operands {
    sources: Vec<Source>,
    targets: Vec<*mut u8>,
    /// The buffers of each seat, during a call with direct access.
    neighbours: Vec<Addresses>,
    /// The tree over all seats.
    all_seats: Vec<Source>,
}

// SAFETY: the pointers are only used within the call that stored them.
unsafe impl Send for Operands {}

impl Operands {
    pub fn new(shape: Shape<'_>, seats: usize) -> Self {
        let tree_over = |seats| {
            let job = Job::all_reduce(Shape::new(1, seats).ok()?, Reduction::sum(DType::U8), 1);
            let schedule = job
                .with_form(Form::Small)
                .schedule(Access::ScratchOnly)
                .ok()?;
            schedule.rank(0).ok()?.stage(1).find_map(|step| match step {
                Step::Reduce { operands, .. } => Some(
                    operands
                        .map(|operand| Source {
                            start: ptr::null(),
                            merges: operand.merges,
                        })
                        .collect(),
                ),
                _ => None,
            })
        };
        // A rank or a server has at most 64 partial sums.
        let most_sources = 64 * seats.max(shape.servers() as usize);
        Self {
            sources: Vec::with_capacity(most_sources),
            targets: Vec::with_capacity(seats + 1),
            neighbours: Vec::with_capacity(seats),
            all_seats: tree_over(seats as u32).unwrap_or_default(),
        }
    }
}

impl Endpoint {
    /// Reduces what all seats posted into `output`.
    ///
    /// # Safety
    /// Each posted `output.len()` bytes with the last barrier; this rank's are `input` or `output`.
    #[inline]
    pub(super) unsafe fn reduce_posted(
        &mut self,
        reduction: Reduction,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) {
        let (sources, bytes, target) = (
            &mut self.operands.all_seats[..],
            output.len(),
            output.as_mut_ptr(),
        );
        for (seat, source) in sources.iter_mut().enumerate() {
            source.start = self.board.posted_bytes(seat, bytes);
        }
        // The others are reading our copy, so the original is the one that is surely in our cache.
        sources[self.board.me].start = input.map_or(target, <[u8]>::as_ptr);
        let (source_dtype, finish) = (reduction.dtype(), Some(sources.len() as u64));
        let len = bytes >> source_dtype.size().trailing_zeros();
        // SAFETY: posted bytes stay untouched until our next barrier, and `output` is ours alone.
        unsafe {
            self.options.simd.reduce(&Tree {
                reduction,
                source_dtype,
                finish,
                sources,
                targets: &[target],
                len,
            })
        }
    }

    /// Reads the addresses that all seats posted with the last barrier.
    pub(super) fn find_neighbours_buffers(&mut self) -> Result<(), Error> {
        self.operands.neighbours.clear();
        for seat in self.board.seats() {
            // SAFETY: all seats posted a call with direct access, and so three words.
            let [input, output, extent] =
                unsafe { self.board.posted_bytes(seat, 24).cast::<[u64; 3]>().read() };
            let pointers = match &mut self.neighbours {
                Neighbours::Threads(_) => {
                    let _ = extent;
                    [input, output]
                        .map(|address| ptr::with_exposed_provenance_mut(address as usize))
                }
                #[cfg(target_os = "linux")]
                Neighbours::Processes(_) if seat == self.board.me => [ptr::null_mut(); 2],
                #[cfg(target_os = "linux")]
                Neighbours::Processes(processes) => match processes.view(seat, extent) {
                    Ok(heap) => [input, output].map(|offset| heap.wrapping_add(offset as usize)),
                    Err(error) => {
                        self.fail(Fault::Gone(self.rank));
                        return Err(error);
                    }
                },
            };
            self.operands.neighbours.push(Addresses {
                input: pointers[0],
                output: pointers[1],
            });
        }
        Ok(())
    }

    #[inline]
    fn address(&self, buffers: &Buffers<'_>, rank: u32, region: Region) -> *mut u8 {
        let seat = self.board.seat_of(rank);
        let addresses = || {
            if rank == self.rank {
                buffers.own
            } else {
                self.operands.neighbours[seat]
            }
        };
        let start = match region.buffer {
            Buffer::Input(part) => addresses()
                .input
                .wrapping_add(usize::from(part) * buffers.input_bytes),
            Buffer::Output => addresses().output,
            Buffer::Scratch => self.board.scratch(seat, self.half),
        };
        start.wrapping_add(region.bytes().start as usize)
    }

    /// Runs this rank's steps of one stage, and waits for its messages.
    ///
    /// The callers uphold what makes this sound: all ranks have agreed on the job (or this is a
    /// stage that only fills our scratch), each has checked its own buffers, and a barrier
    /// separates the stages. The schedule then keeps every region in bounds and free of races.
    pub(super) fn run_stage(
        &mut self,
        schedule: &Schedule<'_>,
        stage: u64,
        buffers: &Buffers<'_>,
    ) -> Result<(), Error> {
        let (job, me) = (schedule.job(), self.rank);
        schedule.rank(me)?.stage(stage).for_each(|step| match step {
            Step::Reduce {
                target,
                operands,
                finish,
                publish,
            } => {
                let mut source_dtype = target.dtype;
                self.operands.sources.clear();
                for operand in operands {
                    let start = self.address(buffers, operand.rank, operand.region);
                    self.operands.sources.push(Source {
                        start,
                        merges: operand.merges,
                    });
                    source_dtype = operand.region.dtype;
                }
                let shape = job.shape();
                let (ranks, region) = match publish {
                    Some(Publish::Neighbours(region)) => {
                        (shape.ranks_of(shape.server_of(me).unwrap_or(0)), region)
                    }
                    _ => (0..0, target),
                };
                let own = publish.and_then(|publish| {
                    if let Publish::Own(region) = publish {
                        Some((me, region))
                    } else {
                        None
                    }
                });
                let neighbours = ranks.filter(|&rank| rank != me).map(|rank| (rank, region));
                self.operands.targets.clear();
                for (rank, region) in neighbours.chain(own).chain([(me, target)]) {
                    self.operands
                        .targets
                        .push(self.address(buffers, rank, region));
                }
                let Operands {
                    sources, targets, ..
                } = &self.operands;
                let (reduction, finish) = (job.reduction(), finish.then(|| job.leaf_count()));
                let tree = Tree {
                    reduction,
                    source_dtype,
                    finish,
                    sources,
                    targets,
                    len: target.len as usize,
                };
                // SAFETY: see above; a schedule's operands form a tree.
                unsafe { self.options.simd.reduce(&tree) }
            }
            #[cfg(feature = "mpi")]
            Step::Receive {
                from,
                target: region,
                ..
            }
            | Step::Send {
                to: from,
                source: region,
            } if self.network.is_some() => {
                let (start, sends) = (
                    self.address(buffers, me, region),
                    matches!(step, Step::Send { .. }),
                );
                if let Some(network) = &mut self.network {
                    // SAFETY: see above; the message is waited for below.
                    unsafe { network.post_data(sends, from, start, region.size() as usize) }
                }
            }
            Step::Copy {
                from,
                source,
                target,
            }
            | Step::Receive {
                from,
                source,
                target,
            } => {
                let (from, to) = (
                    self.address(buffers, from, source),
                    self.address(buffers, me, target),
                );
                let (bytes, is_staged) = (
                    source.size() as usize,
                    [source.buffer, target.buffer].contains(&Buffer::Scratch),
                );
                // SAFETY: see above.
                unsafe {
                    if is_staged {
                        self.options.simd.copy(to, from, bytes)
                    } else {
                        to.copy_from_nonoverlapping(from, bytes)
                    }
                }
            }
            // Its receiver shares the board, and copies it.
            Step::Send { .. } => {}
        });
        self.board.end_work();
        self.wait_for_messages().map_err(|fault| self.fail(fault))
    }

    fn wait_for_messages(&mut self) -> Result<(), Fault> {
        #[cfg(feature = "mpi")]
        if let Some(network) = &mut self.network {
            return network.wait_for_data();
        }
        Ok(())
    }
}
