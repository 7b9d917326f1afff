//! Finding out that a rank of another host has died, which MPI does not report.
//!
//! Every process listens on a TCP port and never accepts. A rank connects there when it first deals with that process,
//! and no byte ever passes. The other host's kernel keeps such a *lifeline* up while the process computes or is
//! stopped, and resets it when the process ends. So no thread has to answer, and a slow rank is never taken for dead.
//!
//! A lifeline that never came up, as behind a firewall, says nothing. One that breaks is made again, and only if that
//! fails is the rank dead.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

use crate::lock;

/// Each takes a file descriptor. A rank's partners in the agreement come first, and there are at most 32 of those.
const MOST_LINES: usize = 128;
/// Between two probes of a host, once a rank has been waited for.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// So many unanswered probes break a lifeline.
const PROBES: u32 = 4;
/// How long a host may then stay out of reach.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// What a process sent before it ended has this long to arrive.
const LATE_DATA_WAIT: Duration = Duration::from_secs(1);

/// Where a process listens, as ranks tell each other: an IPv6 address and a port, or zeros.
pub type Address = [u16; 9];

fn encode(address: SocketAddr) -> Address {
    let ip = match address.ip() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    let mut words = [address.port(); 9];
    words[..8].copy_from_slice(&ip.segments());
    words
}

fn decode([ip @ .., port]: Address) -> Option<SocketAddr> {
    (port != 0).then(|| SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), port))
}

fn listen(address: SocketAddr) -> Option<TcpListener> {
    let listener = TcpListener::bind(address).ok()?;
    // Lifelines stay in the queue for ever, so it is as long as the system allows.
    net::listen(&listener, i32::MAX).ok()?;
    Some(listener)
}

/// Listens on the address of this host's name until the process ends, so that a closed port means just that.
pub fn own_address(host_name: &str) -> Address {
    static LISTENER: OnceLock<Option<TcpListener>> = OnceLock::new();
    let listener = LISTENER.get_or_init(|| {
        let addresses = (host_name, 0).to_socket_addrs().ok()?;
        addresses
            .filter(|address| !address.ip().is_loopback())
            .find_map(listen)
    });
    let address = listener
        .as_ref()
        .and_then(|listener| listener.local_addr().ok());
    address.map(encode).unwrap_or_default()
}

/// Starts to connect, without waiting.
fn dial(address: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    match net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(errno) => Err(errno),
    }
}

/// Whether a connection has come up, or else why it has ended.
fn is_up(socket: &OwnedFd) -> Result<bool, Errno> {
    sockopt::socket_error(socket)??;
    Ok(net::getpeername(socket).is_ok())
}

fn start_probes(socket: &OwnedFd) -> Result<(), Errno> {
    sockopt::set_tcp_keepidle(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(socket, PROBES)?;
    sockopt::set_socket_keepalive(socket, true)
}

enum Line {
    /// It has not been seen up yet.
    New(OwnedFd),
    Up(OwnedFd),
    /// It broke, and is being made again.
    Broken {
        attempt: Result<OwnedFd, Errno>,
        since: Instant,
        last_look: Instant,
    },
    Useless,
}

impl Line {
    fn broken(address: SocketAddr) -> Self {
        let now = Instant::now();
        Self::Broken {
            attempt: dial(address),
            since: now,
            last_look: now,
        }
    }

    fn up(socket: OwnedFd) -> Self {
        // Without probes, the end of a process still shows, though that of its host does not.
        let _ = start_probes(&socket);
        Self::Up(socket)
    }

    /// What has become of it by now.
    fn look(self, address: SocketAddr) -> Self {
        match self {
            Self::New(socket) => match is_up(&socket) {
                Ok(true) => Self::up(socket),
                Ok(false) => Self::New(socket),
                // Only a connection that was up can be reset.
                Err(Errno::CONNRESET) => Self::broken(address),
                Err(_) => Self::Useless,
            },
            Self::Up(socket) if is_up(&socket) == Ok(true) => Self::Up(socket),
            Self::Up(_) => Self::broken(address),
            // What was seen in an earlier wait says nothing about this one.
            Self::Broken { last_look, .. } if last_look.elapsed() > LONGEST_SILENCE / 4 => {
                Self::broken(address)
            }
            Self::Broken { attempt, since, .. } => {
                let attempt = match attempt.and_then(|socket| Ok((is_up(&socket)?, socket))) {
                    Ok((true, socket)) => return Self::up(socket),
                    Ok((false, socket)) => Ok(socket),
                    Err(Errno::CONNREFUSED) => Err(Errno::CONNREFUSED),
                    Err(_) => dial(address),
                };
                Self::Broken {
                    attempt,
                    since,
                    last_look: Instant::now(),
                }
            }
            Self::Useless => Self::Useless,
        }
    }

    fn shows_death(&self) -> bool {
        let Self::Broken { attempt, since, .. } = self else {
            return false;
        };
        match attempt {
            Err(Errno::CONNREFUSED) => since.elapsed() >= LATE_DATA_WAIT,
            Ok(_) | Err(Errno::HOSTUNREACH | Errno::NETUNREACH) => {
                since.elapsed() >= LONGEST_SILENCE
            }
            // The trouble is here, such as a lack of file descriptors.
            Err(_) => false,
        }
    }
}

/// One rank's lifelines to those of other hosts.
pub struct Lifelines {
    /// By world rank.
    addresses: Box<[Option<SocketAddr>]>,
    /// Whether a rank has had its chance of a lifeline. Every message asks, so this takes no lock.
    was_tried: Box<[AtomicBool]>,
    lines: Mutex<HashMap<u32, Line>>,
}

impl Lifelines {
    /// Ranks that listen on the IP address of `own` get no lifeline, as it would not leave this host.
    pub fn new(own: Address, addresses: &[Address]) -> Self {
        let own = decode(own).map(|own| own.ip());
        let distant = |&address| decode(address).filter(|address| Some(address.ip()) != own);
        Self {
            addresses: addresses.iter().map(distant).collect(),
            was_tried: addresses.iter().map(|_| AtomicBool::new(false)).collect(),
            lines: Mutex::new(HashMap::with_capacity(MOST_LINES)),
        }
    }

    /// Starts a lifeline to a rank, unless there is one or there are too many.
    pub fn attach(&self, rank: u32) {
        let was_tried = &self.was_tried[rank as usize];
        let Some(address) = self.addresses[rank as usize].filter(|_| !was_tried.load(Relaxed))
        else {
            return;
        };
        was_tried.store(true, Relaxed);
        let mut lines = lock(&self.lines);
        if lines.len() < MOST_LINES {
            lines
                .entry(rank)
                .or_insert_with(|| dial(address).map_or(Line::Useless, Line::New));
        }
    }

    /// Whether a rank's process has ended, or its host no longer answers. A waiter asks this again and again.
    pub fn has_died(&self, rank: u32) -> bool {
        let mut lines = lock(&self.lines);
        let Some((line, address)) = lines.get_mut(&rank).zip(self.addresses[rank as usize]) else {
            return false;
        };
        *line = std::mem::replace(line, Line::Useless).look(address);
        line.shows_death()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attached() -> (TcpListener, Lifelines) {
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let lifelines = Lifelines::new(
            Address::default(),
            &[encode(listener.local_addr().unwrap())],
        );
        lifelines.attach(0);
        (listener, lifelines)
    }

    fn dies_within(lifelines: &Lifelines, time: Duration) -> bool {
        let start = Instant::now();
        while start.elapsed() < time && !lifelines.has_died(0) {
            std::thread::sleep(Duration::from_millis(10));
        }
        lifelines.has_died(0)
    }

    #[test]
    fn a_process_that_has_ended_is_dead_though_nobody_looked_before() {
        let (listener, lifelines) = attached();
        drop(listener);
        assert!(dies_within(&lifelines, LONGEST_SILENCE));
    }

    #[test]
    fn a_lifeline_that_is_reset_on_the_way_is_made_again() {
        let (listener, lifelines) = attached();
        assert!(!lifelines.has_died(0));
        let (accepted, _) = listener.accept().unwrap();
        sockopt::set_socket_linger(&accepted, Some(Duration::ZERO)).unwrap();
        drop(accepted);
        assert!(!dies_within(&lifelines, 2 * LATE_DATA_WAIT));
        drop(listener);
        assert!(dies_within(&lifelines, LONGEST_SILENCE));
    }

    #[test]
    fn a_port_that_was_never_reached_says_nothing() {
        let closed = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::bind(&closed, &SocketAddr::from(([127, 0, 0, 1], 0))).unwrap();
        let address = net::getsockname(&closed).unwrap().try_into().unwrap();
        let lifelines = Lifelines::new(Address::default(), &[encode(address)]);
        lifelines.attach(0);
        assert!(!dies_within(&lifelines, 2 * LATE_DATA_WAIT));
    }
}
