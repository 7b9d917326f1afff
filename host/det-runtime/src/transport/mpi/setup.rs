//! Starting MPI, and finding out which ranks share a machine.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::ThreadId;

use mpi::Threading;
use mpi::environment::{Universe, is_finalized, threading_support};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, CommunicatorCollectives as _, Group as _};

use super::Network;
use crate::transport::shm::Heap;
use crate::transport::{Endpoint, Neighbours, Servers, threads};
use crate::{Error, Options};

/// MPI itself. If we started it, it ends with the last communicator.
pub struct Library {
    _universe: Option<Universe>,
    /// The one thread that may call it, if the program started it without thread support.
    only_thread: Option<ThreadId>,
    turn: Mutex<()>,
}

// SAFETY: the universe is only dropped, and all calls go through `lock`.
unsafe impl Send for Library {}
// SAFETY: as for `Send`.
unsafe impl Sync for Library {}

impl Library {
    fn get() -> Result<Arc<Self>, Error> {
        static CURRENT: Mutex<Weak<Library>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(library) = current.upgrade() {
            return Ok(library);
        }
        if is_finalized() {
            return Err(Error::Setup(
                "MPI has ended and cannot start again: keep one communicator alive".into(),
            ));
        }
        let universe =
            mpi::initialize_with_threading(Threading::Serialized).map(|(universe, _)| universe);
        let only_thread =
            (threading_support() < Threading::Serialized).then(|| std::thread::current().id());
        let library = Arc::new(Self {
            _universe: universe,
            only_thread,
            turn: Mutex::new(()),
        });
        *current = Arc::downgrade(&library);
        Ok(library)
    }

    pub fn is_usable_here(&self) -> bool {
        self.only_thread
            .is_none_or(|only| only == std::thread::current().id())
    }

    /// The right to call MPI.
    pub fn lock(&self) -> MutexGuard<'_, ()> {
        assert!(
            self.is_usable_here(),
            "MPI was started without support for threads, and is used from another"
        );
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Network {
    fn new(group: SimpleCommunicator, library: Arc<Library>, label: u32) -> Self {
        let (rank, ranks) = (group.rank() as u32, group.size() as u32);
        // A stage has at most 64 messages each way, unless it has one for every rank.
        let most_requests = 128 + 2 * ranks as usize;
        Self {
            group: Some(group),
            library,
            rank,
            ranks,
            label,
            timeout: Default::default(),
            requests: Vec::with_capacity(most_requests),
            peers: Vec::with_capacity(most_requests),
            words: Vec::new(),
            has_failed: false,
        }
    }

    pub fn subgroup(&self, ranks: &[u32]) -> Result<Self, Error> {
        let (_turn, group) = (
            self.library.lock(),
            self.group.as_ref().expect("a live communicator"),
        );
        let members = group
            .group()
            .include(&ranks.iter().map(|&rank| rank as i32).collect::<Vec<_>>());
        let group = group
            .split_by_subgroup(&members)
            .ok_or_else(|| Error::Setup("MPI made no subgroup".into()))?;
        Ok(Self::new(group, self.library.clone(), self.label))
    }

    /// For each rank: the lowest rank of its machine, its label, its scratch and a random number.
    fn survey(&self, options: &Options) -> Vec<[u64; 4]> {
        let (_turn, group) = (
            self.library.lock(),
            self.group.as_ref().expect("a live communicator"),
        );
        let machine = group
            .split_shared(self.rank as i32)
            .group()
            .translate_rank(0, &group.group());
        let own = [
            machine.unwrap_or(0) as u64,
            self.label.into(),
            options.scratch_bytes,
            RandomState::new().hash_one(self.rank),
        ];
        let mut all = vec![[0; 4]; self.ranks as usize];
        group.all_gather_into(&own[..], all.as_flattened_mut());
        all
    }
}

impl Endpoint {
    pub fn mpi(options: &Options, server_of: impl FnOnce(u32) -> u32) -> Result<Self, Error> {
        let library = Library::get()?;
        let network = {
            let _turn = library.lock();
            let group = SimpleCommunicator::world().duplicate();
            let label = server_of(group.rank() as u32);
            Network::new(group, library.clone(), label)
        };
        Self::over_network(network, options, None)
    }

    pub(in crate::transport) fn over_network(
        mut network: Network,
        options: &Options,
        heap: Option<Arc<Heap>>,
    ) -> Result<Self, Error> {
        let (survey, rank) = (network.survey(options), network.rank);
        if let Some(other) = survey.iter().position(|other| other[2] != survey[0][2]) {
            let (first, second) = (survey[0][2], survey[other][2]);
            return Err(Error::Setup(format!(
                "rank 0 has {first} bytes of scratch, and rank {other} has {second}"
            )));
        }
        let servers =
            Servers::from_labels(&survey.iter().map(|rank| &rank[..2]).collect::<Vec<_>>())?;
        let shape = servers.shape();
        let here = shape.ranks_of(shape.server_of(rank).unwrap_or(0));
        network.timeout = options.timeout;
        network.words = vec![Default::default(); (shape.servers() as usize).max(4)];
        // Where no two ranks share memory, any buffer is as good as a registered one.
        let endpoint = if shape.servers() == shape.ranks() {
            threads::boards(here, options).map(|mut boards| {
                let board = boards.next().expect("a board for the one rank");
                Self::new(
                    rank,
                    servers,
                    *options,
                    board,
                    Neighbours::Threads(Arc::default()),
                )
            })
        } else {
            let job = format!("mpi {:x} {}", survey[here.start as usize][3], here.start);
            Self::among_processes(job, here, rank, servers, options, heap)
        };
        match endpoint {
            Ok(endpoint) => Ok(Self {
                network: Some(network),
                ..endpoint
            }),
            Err(error) => {
                network.abandon(crate::transport::fault::Fault::Gone(rank));
                Err(error)
            }
        }
    }
}
