//! Messages from one rank to another.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::protocol::messages::{OwnedBuffer, Role, Started};
use crate::{Communicator, DType, Element, Error, Failed};

impl Communicator {
    /// Sends `data` to another rank with tag 0, and returns once that has received it. Two ranks
    /// that both send first get a [`Mismatch`](Error::Mismatch): use
    /// [`send_receive`](Self::send_receive) or [`start_send`](Self::start_send).
    ///
    #[doc = example!(on 2 ranks)]
    /// let mut activations = [0.0f32; 3];
    /// if world.rank() == 0 {
    ///     world.send(&[1.0f32, 2.0, 3.0], 1)?;
    /// } else {
    ///     world.receive(&mut activations, 0)?;
    ///     assert_eq!(activations, [1.0, 2.0, 3.0]);
    /// }
    #[doc = example!(end)]
    pub fn send<T: Element>(&mut self, data: &[T], to: u32) -> Result<(), Error> {
        self.executor
            .endpoint
            .transfer(Some((to, T::DTYPE, cast_slice(data))), None)
    }

    /// Fills `buffer` with another rank's next message of tag 0, which must have its type and length.
    pub fn receive<T: Element>(&mut self, buffer: &mut [T], from: u32) -> Result<(), Error> {
        self.executor
            .endpoint
            .transfer(None, Some((from, T::DTYPE, cast_slice_mut(buffer))))
    }

    /// Sends and receives at once, as in a ring or a swap. If one of the two is a mismatch, the
    /// other still takes place.
    ///
    #[doc = example!(on 3 ranks)]
    /// let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    /// let mut received = [0];
    /// world.send_receive(&[world.rank()], next, &mut received, previous)?;
    /// assert_eq!(received, [previous]);
    #[doc = example!(end)]
    pub fn send_receive<T: Element>(
        &mut self,
        data: &[T],
        to: u32,
        buffer: &mut [T],
        from: u32,
    ) -> Result<(), Error> {
        let send = (to, T::DTYPE, cast_slice(data));
        let receive = (from, T::DTYPE, cast_slice_mut(buffer));
        self.executor.endpoint.transfer(Some(send), Some(receive))
    }

    /// Starts sending `data` to another rank, and returns at once. A thread of the library moves it
    /// while the caller computes or makes other calls.
    ///
    /// Messages from one rank with one `tag` are received in the order in which they were started.
    ///
    #[doc = example!(on 3 ranks)]
    /// let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
    /// let sending = world.start_send(vec![world.rank(); 1000], next, 7);
    /// let receiving = world.start_receive(vec![0u32; 1000], previous, 7);
    /// // ... compute ...
    /// assert_eq!(receiving.wait()?, [previous; 1000]);
    /// sending.wait()?;
    #[doc = example!(end)]
    pub fn start_send<T: Element, B>(&mut self, data: B, to: u32, tag: u32) -> Transfer<B>
    where
        B: Deref<Target = [T]> + Send + 'static,
    {
        let buffer = Owned {
            buffer: data,
            bytes: |data: &B| cast_slice(&data[..]),
            bytes_mut: |_| &mut [],
        };
        self.start(Role::Send, Some(to), tag, T::DTYPE, buffer)
    }

    /// Starts receiving a message with this `tag` from another rank, and returns at once. The
    /// message must have the type and length of `buffer`.
    pub fn start_receive<T: Element, B>(&mut self, buffer: B, from: u32, tag: u32) -> Transfer<B>
    where
        B: DerefMut<Target = [T]> + Send + 'static,
    {
        let buffer = Owned::writable(buffer);
        self.start(Role::Receive, Some(from), tag, T::DTYPE, buffer)
    }

    /// As [`start_receive`](Self::start_receive), from whichever rank offers a message with this
    /// `tag` first. [`Transfer::wait_with_peer`] says which that was.
    pub fn start_receive_any<T: Element, B>(&mut self, buffer: B, tag: u32) -> Transfer<B>
    where
        B: DerefMut<Target = [T]> + Send + 'static,
    {
        self.start(Role::Receive, None, tag, T::DTYPE, Owned::writable(buffer))
    }

    fn start<B: Send + 'static>(
        &mut self,
        role: Role,
        peer: Option<u32>,
        tag: u32,
        dtype: DType,
        buffer: Owned<B>,
    ) -> Transfer<B> {
        let group = self.group();
        Transfer(
            match group.posting(role, peer, tag, dtype, buffer.bytes().len()) {
                Ok(posting) => Started::new(group, posting, Box::new(buffer))
                    .map_err(|(error, buffer)| Failed::new(error, Owned::unwrap(buffer))),
                Err(error) => Err(Failed::new(error, buffer.buffer)),
            },
        )
    }
}

/// A caller's buffer, with the ways to see it as bytes.
struct Owned<B> {
    buffer: B,
    bytes: fn(&B) -> &[u8],
    bytes_mut: fn(&mut B) -> &mut [u8],
}

impl<B: 'static> Owned<B> {
    fn writable<T: Element>(buffer: B) -> Self
    where
        B: DerefMut<Target = [T]>,
    {
        Self {
            buffer,
            bytes: |buffer| cast_slice(&buffer[..]),
            bytes_mut: |buffer| cast_slice_mut(&mut buffer[..]),
        }
    }

    fn unwrap(erased: Box<dyn OwnedBuffer>) -> B {
        let erased: Box<dyn Any> = erased;
        erased
            .downcast::<Self>()
            .expect("the buffer that was given")
            .buffer
    }
}

impl<B: Send + 'static> OwnedBuffer for Owned<B> {
    fn bytes(&self) -> &[u8] {
        (self.bytes)(&self.buffer)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        (self.bytes_mut)(&mut self.buffer)
    }
}

/// A send or a receive under way. It owns its buffer until it is waited for, so forgetting it is safe.
///
/// If it is dropped, it goes on by itself for as long as its communicator lives. The timeout counts
/// from the first time that it is asked about, and again from any progress. Unlike a blocking call,
/// a wait that can never end is only found by that timeout, as another thread might yet end it.
#[must_use = "only waiting shows whether it succeeded"]
pub struct Transfer<B>(Result<Started, Failed<B>>);

impl<B: 'static> Transfer<B> {
    /// Whether it has succeeded or failed, so that [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        self.wait_timeout(Duration::ZERO)
    }

    /// Waits about so long at most, and returns whether it [is done](Self::is_done). Running out of
    /// time does no harm.
    pub fn wait_timeout(&self, at_most: Duration) -> bool {
        let start = Instant::now();
        let Ok(started) = &self.0 else { return true };
        started.wait(|| start.elapsed() >= at_most).unwrap_or(true)
    }

    /// Waits until the whole message has been received, and gives the buffer back.
    ///
    /// # Errors
    /// As for any call of a communicator; the buffer comes back with the error.
    ///
    /// # Panics
    /// In a forked child of the process that started it.
    pub fn wait(self) -> Result<B, Failed<B>> {
        self.wait_with_peer().map(|(buffer, _)| buffer)
    }

    /// As [`wait`](Self::wait), and also returns the rank at the other end.
    pub fn wait_with_peer(self) -> Result<(B, u32), Failed<B>> {
        let (buffer, peer) = self.0?.finish();
        let buffer = Owned::unwrap(buffer);
        match peer {
            Ok(peer) => Ok((buffer, peer)),
            Err(error) => Err(Failed { error, buffer }),
        }
    }
}

impl<B> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer").finish_non_exhaustive()
    }
}
