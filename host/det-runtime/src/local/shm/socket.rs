//! Unix sockets in the abstract namespace, which carry whole messages and descriptors.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::geteuid;

use crate::{Error, hash};

const MAX_MESSAGE_BYTES: usize = 1024;

/// The job's name is only ever hashed, so any text is safe.
fn address(job: &str) -> Result<SocketAddrUnix, Error> {
    let name = format!(
        "shardwright/{}/{:016x}",
        geteuid().as_raw(),
        hash::of_text(job)
    );
    SocketAddrUnix::new_abstract_name(name.as_bytes())
        .map_err(Error::system("name the job's socket"))
}

fn open() -> Result<OwnedFd, Error> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )
    .map_err(Error::system("open a socket"))
}

/// Which of `sockets` can be read, after waiting `at_most` so long for one.
fn readable<'a>(
    sockets: impl Iterator<Item = &'a OwnedFd>,
    at_most: Duration,
) -> Result<Vec<bool>, Error> {
    let mut polled: Vec<_> = sockets
        .map(|socket| PollFd::new(socket, PollFlags::IN))
        .collect();
    match poll(&mut polled, at_most.try_into().ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(polled
            .iter()
            .map(|socket| !socket.revents().is_empty())
            .collect()),
        Err(cause) => Err(Error::system("wait for the other ranks")(cause)),
    }
}

pub struct Listener(OwnedFd);

impl Listener {
    /// `None` if another process listens under this name.
    pub fn bind(job: &str) -> Result<Option<Self>, Error> {
        let socket = open()?;
        match net::bind(&socket, &address(job)?).and_then(|()| net::listen(&socket, 4096)) {
            Ok(()) => Ok(Some(Self(socket))),
            Err(Errno::ADDRINUSE) => Ok(None),
            Err(cause) => Err(Error::system("listen for the other ranks")(cause)),
        }
    }

    /// Waits `at_most` so long. Returns which of `sockets` can be read, and a newcomer if there is one.
    pub fn wait<'a>(
        &'a self,
        sockets: impl Iterator<Item = &'a Socket>,
        at_most: Duration,
    ) -> Result<(Vec<bool>, Option<Socket>), Error> {
        let mut ready = readable(sockets.map(|socket| &socket.0).chain([&self.0]), at_most)?;
        if ready.pop() != Some(true) {
            return Ok((ready, None));
        }
        let accepted = retry_on_intr(|| net::accept_with(&self.0, SocketFlags::CLOEXEC));
        let doing = "accept a rank (the first rank needs a descriptor for each: see `ulimit -n`)";
        let newcomer = Socket(accepted.map_err(Error::system(doing))?);
        Ok((ready, Some(newcomer).filter(Socket::peer_is_own_user)))
    }
}

pub struct Socket(OwnedFd);

impl Socket {
    /// `None` if nobody listens under this name.
    pub fn connect(job: &str) -> Result<Option<Self>, Error> {
        let socket = Self(open()?);
        match net::connect(&socket.0, &address(job)?) {
            Ok(()) if socket.peer_is_own_user() => Ok(Some(socket)),
            Ok(()) => Err(Error::Setup(format!(
                "another user holds the socket of job {job:?}"
            ))),
            Err(Errno::CONNREFUSED | Errno::INTR) => Ok(None),
            Err(cause) => Err(Error::system("reach the job's first rank")(cause)),
        }
    }

    /// Abstract sockets have no permissions, so both ends check.
    fn peer_is_own_user(&self) -> bool {
        net::sockopt::socket_peercred(&self.0).is_ok_and(|peer| peer.uid == geteuid())
    }

    /// Sends a message, and returns false if it must be tried again: a user who is not root may
    /// only have so many descriptors on their way. A closed socket shows when it is next read.
    pub fn try_send(&self, message: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<bool, Error> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        let bytes = [IoSlice::new(message)];
        match retry_on_intr(|| {
            net::sendmsg(self.0.as_fd(), &bytes, &mut control, SendFlags::NOSIGNAL)
        }) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(true),
            Err(Errno::TOOMANYREFS) => Ok(false),
            Err(cause) => Err(Error::system("write to another rank")(cause)),
        }
    }

    pub fn is_readable(&self, within: Duration) -> Result<bool, Error> {
        Ok(readable([&self.0].into_iter(), within)?[0])
    }

    /// The next message, which is empty if the other end has closed.
    pub fn receive(&self) -> Result<(Vec<u8>, Vec<OwnedFd>), Error> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut message = vec![0; MAX_MESSAGE_BYTES];
        let received = loop {
            let mut bytes = [IoSliceMut::new(&mut message)];
            match net::recvmsg(&self.0, &mut bytes, &mut control, RecvFlags::CMSG_CLOEXEC) {
                // A peer that closed with unread messages is reported once, before its last words.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                outcome => break outcome.map_err(Error::system("hear from another rank"))?,
            }
        };
        // The kernel drops the descriptors that a process has no room for.
        if received.flags.contains(ReturnFlags::CTRUNC) {
            return Err(Error::system("receive the job's shared memory")(
                Errno::MFILE,
            ));
        }
        message.truncate(received.bytes);
        let descriptors = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
            _ => Vec::new(),
        });
        Ok((message, descriptors.collect()))
    }
}
