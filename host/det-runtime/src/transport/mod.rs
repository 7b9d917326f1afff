//! One rank's end of a job: a board that it shares with the ranks of its machine, and perhaps a
//! network to the rest. All three back ends run the same schedules through this.

mod agreement;
mod board;
mod collective;
mod fault;
mod mailbox;
#[cfg(feature = "mpi")]
mod mpi;
mod registered;
#[cfg(target_os = "linux")]
mod shm;
mod stage;
mod threads;
mod wait;

use std::collections::HashMap;
use std::sync::Arc;

use shardwright_det_pipeline::Shape;

use crate::{Call, Element, Error, Options};
use board::Board;
pub(crate) use collective::Request;
use fault::Fault;
pub use registered::Registered;
pub(crate) use registered::zeroed;

/// A message to send: to whom, its description, and its bytes.
pub(crate) type Outgoing<'a> = (u32, Call, &'a [u8]);
/// A message to receive: from whom, its description, and room for its bytes.
pub(crate) type Incoming<'a> = (u32, Call, &'a mut [u8]);

/// An owned [`Shape`].
#[derive(Clone)]
pub(crate) enum Servers {
    Equal(Shape<'static>),
    Unequal(Arc<[u64]>),
}

impl Servers {
    fn new(shape: Shape<'_>) -> Self {
        let devices = shape.ranks() / shape.servers();
        let sizes = || (0..shape.servers()).map(|server| shape.ranks_of(server));
        match Shape::new(shape.servers(), devices) {
            Ok(equal) if sizes().all(|ranks| ranks.len() == devices as usize) => Self::Equal(equal),
            _ => Self::Unequal(sizes().map(|ranks| ranks.end.into()).collect()),
        }
    }

    /// Each run of equal labels is a server.
    fn from_labels<L: PartialEq>(labels: &[L]) -> Result<Self, Error> {
        let ends = (1..=labels.len()).filter(|&end| labels.get(end) != labels.get(end - 1));
        Ok(Self::new(Shape::from_ends(
            &ends.map(|end| end as u64).collect::<Vec<_>>(),
        )?))
    }

    #[inline]
    pub fn shape(&self) -> Shape<'_> {
        match self {
            Self::Equal(shape) => *shape,
            Self::Unequal(ends) => Shape::from_ends(ends).expect("the ends of a shape"),
        }
    }
}

/// Who the other ranks on the board are.
enum Neighbours {
    /// Threads, which reach all of each other's memory; or nobody.
    Threads(Arc<threads::Registry>),
    #[cfg(target_os = "linux")]
    Processes(shm::Processes),
}

pub(crate) struct Endpoint {
    pub rank: u32,
    pub servers: Servers,
    is_one_server: bool,
    pub options: Options,
    board: Board,
    neighbours: Neighbours,
    #[cfg(feature = "mpi")]
    network: Option<mpi::Network>,
    /// Which half of the scratch the next pass uses.
    half: usize,
    operands: stage::Operands,
    /// How many subgroups of each list of ranks there have been, which tells them apart.
    subgroups: HashMap<Vec<u32>, u64>,
}

impl Endpoint {
    fn new(
        rank: u32,
        servers: Servers,
        options: Options,
        board: Board,
        neighbours: Neighbours,
    ) -> Self {
        Self {
            rank,
            is_one_server: servers.shape().servers() == 1,
            operands: stage::Operands::new(servers.shape(), board.ranks().len()),
            servers,
            options,
            board,
            neighbours,
            #[cfg(feature = "mpi")]
            network: None,
            half: 0,
            subgroups: HashMap::new(),
        }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn shared_memory(_: &str, _: u32, _: Shape<'_>, _: &Options) -> Result<Self, Error> {
        Err(Error::Setup(
            "shared memory between processes needs Linux".into(),
        ))
    }

    pub fn allocate<T: Element>(&self, len: usize) -> Result<Registered<T>, Error> {
        match &self.neighbours {
            Neighbours::Threads(_) => Registered::ordinary(len),
            #[cfg(target_os = "linux")]
            Neighbours::Processes(processes) => Registered::shared(&processes.heap, len),
        }
    }

    pub fn subgroup(&mut self, ranks: &[u32]) -> Result<Self, Error> {
        self.check_alive()?;
        let (shape, mut sorted) = (self.servers.shape(), ranks.to_vec());
        sorted.sort_unstable();
        let refuse = |why: String| Err(Error::Setup(format!("a subgroup {why}")));
        if let Some(outside) = sorted.last().filter(|&&last| last >= shape.ranks()) {
            return refuse(format!(
                "lists rank {outside} of a job of {}",
                shape.ranks()
            ));
        }
        if let Some(twice) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return refuse(format!("lists rank {} twice", twice[0]));
        }
        let Some(rank) = ranks.iter().position(|&rank| rank == self.rank) else {
            return refuse(format!(
                "is made by its members, and rank {} is not among {ranks:?}",
                self.rank
            ));
        };
        #[cfg(feature = "mpi")]
        if let Some(network) = &self.network {
            return Self::over_network(
                network.subgroup(ranks)?,
                &self.options,
                self.neighbours.heap(),
            );
        }
        let servers = Servers::from_labels(
            &ranks
                .iter()
                .map(|&rank| shape.server_of(rank))
                .collect::<Vec<_>>(),
        )?;
        let earlier = self.subgroups.entry(ranks.to_vec()).or_default();
        *earlier += 1;
        let key = (ranks.to_vec(), *earlier);
        match &self.neighbours {
            Neighbours::Threads(registry) => {
                registry.claim(key, rank, servers.shape(), &self.options)
            }
            #[cfg(target_os = "linux")]
            Neighbours::Processes(processes) => {
                processes.subgroup(&key, rank as u32, servers, &self.options)
            }
        }
    }

    pub fn transfer(
        &mut self,
        send: Option<Outgoing<'_>>,
        receive: Option<Incoming<'_>>,
    ) -> Result<(), Error> {
        self.check_alive()?;
        let ranks = self.servers.shape().ranks();
        for peer in send
            .iter()
            .map(|send| send.0)
            .chain(receive.iter().map(|receive| receive.0))
        {
            if peer >= ranks || peer == self.rank {
                return Err(Error::Setup(format!(
                    "rank {} of {ranks} has no peer {peer}",
                    self.rank
                )));
            }
        }
        let described = [
            send.map(|send| (send.0, send.1)),
            receive.as_ref().map(|receive| (receive.0, receive.1)),
        ];
        #[cfg(feature = "mpi")]
        let answers = match &mut self.network {
            Some(network) => network.transfer(send, receive),
            None => self.board.transfer(&self.neighbours, send, receive),
        };
        #[cfg(not(feature = "mpi"))]
        let answers = self.board.transfer(&self.neighbours, send, receive);
        for (own, other_call) in described
            .into_iter()
            .zip(answers.map_err(|fault| self.fail(fault))?)
        {
            if let Some((other_rank, call)) = own.filter(|&(_, call)| call != other_call) {
                return Err(Error::Mismatch {
                    rank: self.rank,
                    call,
                    other_rank,
                    other_call,
                });
            }
        }
        Ok(())
    }

    #[inline]
    fn check_alive(&mut self) -> Result<(), Error> {
        self.board
            .fault()
            .map_or(Ok(()), |fault| Err(self.fail(fault)))
    }

    /// Ends the job for every rank, and returns the first fault that any of them met.
    #[cold]
    fn fail(&mut self, fault: Fault) -> Error {
        let fault = self.board.record(fault);
        if let Neighbours::Threads(_) = self.neighbours {
            self.board.wait_until_nobody_works();
        }
        #[cfg(feature = "mpi")]
        if let Some(network) = &mut self.network {
            network.abandon(fault);
        }
        fault.into_error(self.options.timeout)
    }
}

impl Neighbours {
    /// Whether the rank in `seat` of the board has ended without a word.
    fn has_died(&self, seat: usize) -> bool {
        match self {
            Self::Threads(_) => {
                let _ = seat;
                false
            }
            #[cfg(target_os = "linux")]
            Self::Processes(processes) => processes.has_died(seat),
        }
    }

    #[cfg(feature = "mpi")]
    fn heap(&self) -> Option<Arc<shm::Heap>> {
        match self {
            Self::Threads(_) => None,
            Self::Processes(processes) => Some(processes.heap.clone()),
        }
    }
}

#[cfg(all(feature = "mpi", not(target_os = "linux")))]
compile_error!("the `mpi` feature needs Linux");
