//! The reference executor: a lowered schedule over the caller's transport, one step at a time.

use core::any::Any;
use core::fmt;
use core::ops::Range;

use crate::lowered::{Action, Direction};
use crate::{Buffer, Error, Lowered, Region, arithmetic};

/// Carries bytes between ranks. Messages between two ranks keep their order, and a send may
/// block until it is received.
pub trait Transport {
    /// Why a transfer failed.
    type Error;

    /// Sends `bytes` to `peer`.
    ///
    /// # Errors
    /// Whatever the transport reports; it ends the collective.
    fn send(&mut self, peer: u32, bytes: &[u8]) -> Result<(), Self::Error>;

    /// Fills `bytes` with the next message from `peer`, which has exactly that size.
    ///
    /// # Errors
    /// Whatever the transport reports; it ends the collective.
    fn receive(&mut self, peer: u32, bytes: &mut [u8]) -> Result<(), Self::Error>;
}

/// Why [`execute`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ExecuteError<E> {
    /// The rank or a buffer does not fit the schedule. Nothing was sent or written.
    Refused(Error),
    /// A transfer failed.
    #[non_exhaustive]
    Transport {
        /// The stage that it was in.
        stage: u64,
        /// The rank at the other end.
        peer: u32,
        /// The transport's error.
        source: E,
    },
}

impl<E: fmt::Display> fmt::Display for ExecuteError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(error) => error.fmt(f),
            Self::Transport {
                stage,
                peer,
                source,
            } => {
                write!(
                    f,
                    "a transfer with rank {peer} failed in stage {stage}: {source}"
                )
            }
        }
    }
}

/// The source is the transport's error, if that is a boxed one or `boxed` has made it one. A transport may fail
/// with any type, and no other can be known to be an error.
impl<E: fmt::Display + fmt::Debug + 'static> core::error::Error for ExecuteError<E> {
    fn source(&self) -> Option<&(dyn core::error::Error + 'static)> {
        match self {
            Self::Refused(_) => None,
            Self::Transport { source, .. } => as_source(source),
        }
    }
}

#[cfg(feature = "alloc")]
type BoxedError = alloc::boxed::Box<dyn core::error::Error + Send + Sync>;

#[cfg(feature = "alloc")]
impl<E: Into<BoxedError>> ExecuteError<E> {
    /// The same error, with the transport's as its [source](core::error::Error::source).
    pub fn boxed(self) -> ExecuteError<BoxedError> {
        match self {
            Self::Refused(error) => ExecuteError::Refused(error),
            Self::Transport {
                stage,
                peer,
                source,
            } => ExecuteError::Transport {
                stage,
                peer,
                source: source.into(),
            },
        }
    }
}

/// What is inside `error`, if it is a boxed error.
pub(crate) fn as_source(error: &dyn Any) -> Option<&(dyn core::error::Error + 'static)> {
    #[cfg(feature = "alloc")]
    if let Some(boxed) = error.downcast_ref::<BoxedError>() {
        return Some(&**boxed);
    } else if let Some(boxed) = error.downcast_ref::<alloc::boxed::Box<dyn core::error::Error>>() {
        return Some(&**boxed);
    }
    error.downcast_ref::<Error>().map(|error| error as _)
}

/// Runs `rank`'s part of `schedule`.
///
/// `inputs` holds the rank's inputs back to back: its one leaf, an accumulator's partial sums, or
/// nothing when the job is in place. Elements are in the host's byte order, at any alignment.
///
/// # Errors
/// A buffer does not have the size that
/// [`buffer_sizes`](crate::lowered::RankLowered::buffer_sizes) gives, or the transport fails.
pub fn execute<T: Transport>(
    schedule: &Lowered<'_>,
    rank: u32,
    transport: &mut T,
    inputs: &[u8],
    output: &mut [u8],
    scratch: &mut [u8],
) -> Result<(), ExecuteError<T::Error>> {
    let steps = schedule.rank(rank).map_err(ExecuteError::Refused)?;
    let sizes = steps.buffer_sizes();
    let input_bytes = sizes.input_bytes.saturating_mul(sizes.inputs.into());
    Error::check_size(Buffer::Input(0), inputs.len() as u64, input_bytes)
        .and(sizes.check_written(output.len() as u64, scratch.len() as u64))
        .map_err(ExecuteError::Refused)?;
    let mut memory = Memory {
        inputs,
        input_bytes: sizes.input_bytes,
        output,
        scratch,
    };
    let reduction = schedule.job().reduction();
    let leaves = schedule.job().leaf_count();
    for stage in 0..schedule.stage_count() {
        for step in steps.stage(stage) {
            match step.action {
                Action::Exchange(batch) => {
                    for transfer in batch.transfers() {
                        let (peer, region) = (transfer.peer, transfer.region);
                        match transfer.direction {
                            Direction::Send => transport.send(peer, memory.read(region)),
                            Direction::Receive => transport.receive(peer, memory.write(region)),
                        }
                        .map_err(|source| ExecuteError::Transport {
                            stage,
                            peer,
                            source,
                        })?;
                    }
                }
                Action::Copy { source, target } => {
                    memory.apply(target, source, <[u8]>::copy_from_slice)
                }
                Action::Combine { source, target } => {
                    memory.apply(target, source, |to, from| {
                        arithmetic::combine(reduction, to, from)
                    });
                }
                Action::Convert { source, target } => {
                    memory.apply(target, source, |to, from| {
                        arithmetic::convert(reduction, to, from)
                    });
                }
                Action::Finish { source, target, .. } => {
                    memory.apply(target, source, |to, from| {
                        arithmetic::finish(reduction, leaves, to, from)
                    });
                }
            }
        }
    }
    Ok(())
}

/// Buffers whose sizes were checked, so that the schedule's regions lie within them.
struct Memory<'m> {
    inputs: &'m [u8],
    input_bytes: u64,
    output: &'m mut [u8],
    scratch: &'m mut [u8],
}

impl Memory<'_> {
    fn bytes(&self, region: Region) -> Range<usize> {
        let skipped = match region.buffer {
            Buffer::Input(part) => u64::from(part) * self.input_bytes,
            Buffer::Output | Buffer::Scratch => 0,
        };
        let bytes = region.bytes();
        (skipped + bytes.start) as usize..(skipped + bytes.end) as usize
    }

    fn read(&self, region: Region) -> &[u8] {
        let buffer = match region.buffer {
            Buffer::Input(_) => self.inputs,
            Buffer::Output => &*self.output,
            Buffer::Scratch => &*self.scratch,
        };
        &buffer[self.bytes(region)]
    }

    fn write(&mut self, region: Region) -> &mut [u8] {
        let bytes = self.bytes(region);
        if region.buffer == Buffer::Output {
            &mut self.output[bytes]
        } else {
            &mut self.scratch[bytes]
        }
    }

    fn apply(&mut self, target: Region, source: Region, f: impl FnOnce(&mut [u8], &[u8])) {
        let (to, from) = (self.bytes(target), self.bytes(source));
        let (written, other) = match target.buffer {
            Buffer::Output => (&mut *self.output, &*self.scratch),
            _ => (&mut *self.scratch, &*self.output),
        };
        match source.buffer {
            Buffer::Input(_) => f(&mut written[to], &self.inputs[from]),
            buffer if buffer != target.buffer => f(&mut written[to], &other[from]),
            _ if to.start < from.start => {
                let (low, high) = written.split_at_mut(from.start);
                f(&mut low[to], &high[..from.len()]);
            }
            _ => {
                let (low, high) = written.split_at_mut(to.start);
                f(&mut high[..to.len()], &low[from]);
            }
        }
    }
}
