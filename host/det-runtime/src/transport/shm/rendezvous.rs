//! How the processes of a job find each other.
//!
//! The lowest rank listens. Each other rank sends it a greeting with its card, and gets back either
//! the board and everyone's card, or the reason why the job cannot start.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use rustix::process::geteuid;

use crate::Error;
use crate::call::fingerprint;
use crate::transport::fault::Fault;

/// Changes whenever the messages here or the layout of the board do.
const PROTOCOL: u64 = 1;
/// How long a failed meeting stays open to tell latecomers why.
const LINGER: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(2);

type Packet = [u64; 8];

const WELCOME: u64 = 0;
const FAULT: u64 = 1;
const OUT_OF_MEMORY: u64 = 2;
const RANK_TWICE: u64 = 3;
const OTHER_SETTINGS: u64 = 4;

/// What a rank hands to all others.
pub struct Card {
    pub life_sign: OwnedFd,
    pub heap: OwnedFd,
}

pub struct Meeting<'a> {
    pub job: &'a str,
    pub ranks: Range<u32>,
    pub rank: u32,
    /// Ranks, servers, a hash of their sizes, and the scratch: what must be equal.
    pub settings: [u64; 4],
    pub timeout: Duration,
}

struct Guest {
    socket: OwnedFd,
    greeted: Option<(u32, Card)>,
}

impl Meeting<'_> {
    /// Returns the board's segment, which the host makes, and the cards in rank order.
    pub fn attend(
        &self,
        card: Card,
        make_board: impl FnOnce() -> Result<OwnedFd, Error>,
    ) -> Result<(OwnedFd, Vec<Card>), Error> {
        let deadline = Instant::now() + self.timeout;
        if self.rank == self.ranks.start {
            self.host(card, deadline, make_board)
        } else {
            self.visit(&card, deadline)
        }
    }

    /// The name is only ever hashed, so any text is safe.
    fn address(&self) -> Result<SocketAddrUnix, Error> {
        let hash = |salt| fingerprint([salt].into_iter().chain(self.job.bytes().map(u64::from)));
        let name = format!(
            "shardwright/{}/{:016x}{:016x}",
            geteuid().as_raw(),
            hash(0),
            hash(1)
        );
        SocketAddrUnix::new_abstract_name(name.as_bytes())
            .map_err(Error::system("name the job's socket"))
    }

    fn host(
        &self,
        card: Card,
        mut deadline: Instant,
        make_board: impl FnOnce() -> Result<OwnedFd, Error>,
    ) -> Result<(OwnedFd, Vec<Card>), Error> {
        let listener = socket()?;
        net::bind(&listener, &self.address()?)
            .and_then(|()| net::listen(&listener, 4096))
            .map_err(|cause| match cause {
                Errno::ADDRINUSE => Error::Setup(format!(
                    "another job named {:?} is starting on this machine",
                    self.job
                )),
                cause => Error::system("listen for the other ranks")(cause),
            })?;
        let board = make_board();
        let mut refusal = match board {
            Ok(_) => None,
            Err(Error::OutOfMemory { needed, available }) => {
                Some(packet(&[OUT_OF_MEMORY, needed, available]))
            }
            Err(_) => Some(packet(&[FAULT, Fault::Gone(self.rank).encode()])),
        };
        let (mut guests, mut greetings) = (Vec::<Guest>::new(), 1);
        while greetings < self.ranks.len() {
            if refusal.is_some() {
                deadline = deadline.min(Instant::now() + LINGER);
            }
            let sockets = guests.iter().map(|guest| guest.socket.as_fd());
            let Some(ready) = first_readable(sockets.chain([listener.as_fd()]), deadline)? else {
                let has_come = |rank| {
                    guests.iter().any(|guest| {
                        guest
                            .greeted
                            .as_ref()
                            .is_some_and(|greeted| greeted.0 == rank)
                    })
                };
                let late = self
                    .ranks
                    .clone()
                    .skip(1)
                    .find(|&rank| !has_come(rank))
                    .unwrap_or(self.rank);
                refusal.get_or_insert(packet(&[FAULT, Fault::Timeout(late).encode()]));
                break;
            };
            if ready == guests.len() {
                let socket = net::accept_with(&listener, SocketFlags::CLOEXEC)
                    .map_err(Error::system("accept a rank"))?;
                guests.extend(is_own_user(&socket).then_some(Guest {
                    socket,
                    greeted: None,
                }));
                continue;
            }
            match (receive(&guests[ready].socket)?, &guests[ready].greeted) {
                (Some((greeting, descriptors)), None) => {
                    let rank = greeting[1] as u32;
                    let patience = Duration::from_millis(greeting[2]).min(self.timeout);
                    (deadline, greetings) =
                        (deadline.min(Instant::now() + patience), greetings + 1);
                    refusal = refusal.or(self.objection(&greeting, &guests));
                    guests[ready].greeted = Some((rank, into_card(descriptors)?));
                }
                _ => {
                    let gone = guests.swap_remove(ready).greeted;
                    refusal = refusal
                        .or(gone.map(|(rank, _)| packet(&[FAULT, Fault::Gone(rank).encode()])));
                }
            }
        }
        // The name is free again before anyone can go on to start another job under it.
        drop(listener);
        if let Some(refusal) = refusal {
            guests
                .iter()
                .for_each(|guest| send(&guest.socket, &refusal, &[]));
            return Err(board
                .err()
                .unwrap_or_else(|| self.refusal_as_error(&refusal)));
        }
        let board = board?;
        let greeted = guests
            .into_iter()
            .filter_map(|guest| Some((guest.greeted?, guest.socket)));
        let mut greeted: Vec<_> = greeted.collect();
        greeted.sort_by_key(|((rank, _), _)| *rank);
        let (mut cards, sockets): (Vec<Card>, Vec<OwnedFd>) = greeted
            .into_iter()
            .map(|((_, card), socket)| (card, socket))
            .unzip();
        cards.insert(0, card);
        for socket in &sockets {
            send(socket, &packet(&[WELCOME]), &[board.as_fd()]);
            cards
                .iter()
                .for_each(|card| send(socket, &packet(&[WELCOME]), &card.descriptors()));
        }
        Ok((board, cards))
    }

    /// Why the sender of `greeting` cannot join.
    fn objection(&self, greeting: &Packet, guests: &[Guest]) -> Option<Packet> {
        let [protocol, rank, _, ranks, servers, sizes, scratch, _] = *greeting;
        let is_taken = |guest: &Guest| {
            guest
                .greeted
                .as_ref()
                .is_some_and(|greeted| u64::from(greeted.0) == rank)
        };
        if protocol != PROTOCOL
            || [ranks, servers, sizes, scratch] != self.settings
            || !self.ranks.contains(&(rank as u32))
        {
            let [own_ranks, own_servers, _, own_scratch] = self.settings;
            Some([
                OTHER_SETTINGS,
                rank,
                ranks,
                servers,
                scratch,
                own_ranks,
                own_servers,
                own_scratch,
            ])
        } else {
            guests
                .iter()
                .any(is_taken)
                .then(|| packet(&[RANK_TWICE, rank]))
        }
    }

    fn refusal_as_error(&self, refusal: &Packet) -> Error {
        let [
            kind,
            a,
            b,
            servers,
            scratch,
            host_ranks,
            host_servers,
            host_scratch,
        ] = *refusal;
        match kind {
            OUT_OF_MEMORY => Error::OutOfMemory {
                needed: a,
                available: b,
            },
            RANK_TWICE => Error::Setup(format!(
                "two processes of job {:?} claim to be rank {a}",
                self.job
            )),
            OTHER_SETTINGS => Error::Setup(format!(
                "ranks differ in their shape, scratch or version: rank {} has {host_ranks} ranks on {host_servers} \
                 servers and {host_scratch} bytes of scratch, and rank {a} has {b} on {servers} and {scratch}",
                self.ranks.start
            )),
            _ => Fault::decode(a)
                .unwrap_or(Fault::Gone(self.ranks.start))
                .into_error(self.timeout),
        }
    }

    fn visit(&self, card: &Card, deadline: Instant) -> Result<(OwnedFd, Vec<Card>), Error> {
        let (host, address, socket) = (self.ranks.start, self.address()?, socket()?);
        loop {
            match net::connect(&socket, &address) {
                Ok(()) => break,
                Err(Errno::CONNREFUSED | Errno::INTR) if Instant::now() < deadline => {
                    std::thread::sleep(RETRY)
                }
                Err(Errno::CONNREFUSED | Errno::INTR) => {
                    return Err(Fault::Timeout(host).into_error(self.timeout));
                }
                Err(cause) => return Err(Error::system("reach the job's first rank")(cause)),
            }
        }
        if !is_own_user(&socket) {
            return Err(Error::Setup(format!(
                "another user holds the socket of job {:?}",
                self.job
            )));
        }
        // The host keeps our deadline for us, since it knows who is missing.
        let patience = deadline
            .saturating_duration_since(Instant::now())
            .as_millis() as u64;
        let [ranks, servers, sizes, scratch] = self.settings;
        send(
            &socket,
            &[
                PROTOCOL,
                self.rank.into(),
                patience,
                ranks,
                servers,
                sizes,
                scratch,
                0,
            ],
            &card.descriptors(),
        );
        let next = || {
            let answered = first_readable([socket.as_fd()].into_iter(), deadline + LINGER)?;
            answered.ok_or(Fault::Timeout(host).into_error(self.timeout))?;
            match receive(&socket)?.ok_or(Error::Gone { rank: host })? {
                ([WELCOME, ..], descriptors) => Ok(descriptors),
                (refusal, _) => Err(self.refusal_as_error(&refusal)),
            }
        };
        let board = next()?.pop().ok_or_else(lost_descriptors)?;
        Ok((
            board,
            self.ranks
                .clone()
                .map(|_| into_card(next()?))
                .collect::<Result<_, _>>()?,
        ))
    }
}

impl Card {
    fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.life_sign.as_fd(), self.heap.as_fd()]
    }
}

fn into_card(descriptors: Vec<OwnedFd>) -> Result<Card, Error> {
    let [life_sign, heap] = descriptors.try_into().map_err(|_| lost_descriptors())?;
    Ok(Card { life_sign, heap })
}

/// The kernel drops the descriptors that a process has no room for.
fn lost_descriptors() -> Error {
    Error::system("receive the other ranks' descriptors")(Errno::MFILE)
}

fn packet(words: &[u64]) -> Packet {
    std::array::from_fn(|index| words.get(index).copied().unwrap_or(0))
}

fn socket() -> Result<OwnedFd, Error> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC,
        None,
    )
    .map_err(Error::system("open a socket"))
}

/// Abstract sockets have no permissions, so both ends check.
fn is_own_user(socket: &OwnedFd) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == geteuid())
}

fn first_readable<'a>(
    sockets: impl Iterator<Item = BorrowedFd<'a>>,
    deadline: Instant,
) -> Result<Option<usize>, Error> {
    let mut polled: Vec<_> = sockets
        .map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN))
        .collect();
    retry_on_intr(|| {
        poll(
            &mut polled,
            deadline
                .saturating_duration_since(Instant::now())
                .try_into()
                .ok()
                .as_ref(),
        )
    })
    .map_err(Error::system("wait for the other ranks"))?;
    Ok(polled
        .iter()
        .position(|socket| !socket.revents().is_empty()))
}

/// A failure shows at the other end, or at the first barrier, as a rank that is gone.
fn send(socket: &OwnedFd, packet: &Packet, descriptors: &[BorrowedFd<'_>]) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    let bytes = [IoSlice::new(bytemuck::bytes_of(packet))];
    let _ = retry_on_intr(|| net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL));
}

/// `None` if the other end has closed.
fn receive(socket: &OwnedFd) -> Result<Option<(Packet, Vec<OwnedFd>)>, Error> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let (mut control, mut packet) = (RecvAncillaryBuffer::new(&mut space), Packet::default());
    let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut packet))];
    match retry_on_intr(|| net::recvmsg(socket, &mut bytes, &mut control, RecvFlags::CMSG_CLOEXEC))
    {
        Ok(received) if received.bytes == size_of::<Packet>() => {
            let descriptors = control.drain().flat_map(|message| match message {
                RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
                _ => Vec::new(),
            });
            Ok(Some((packet, descriptors.collect())))
        }
        Ok(_) | Err(Errno::CONNRESET) => Ok(None),
        Err(cause) => Err(Error::system("hear from another rank")(cause)),
    }
}
