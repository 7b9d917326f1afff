//! The thread that moves a rank's non-blocking transfers while its caller does something else.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use super::Messages;
use super::matching::{Lent, State, Transfer};
use crate::options::{POLL_INTERVAL, polling_sleep};
use crate::protocol::World;

use crate::protocol::links::Links;
use crate::{Error, lock};

/// It starts with the rank's first such transfer, and ends with the rank's last group.
#[derive(Default)]
pub struct ProgressThread(Mutex<Option<Running>>);

struct Running {
    thread: JoinHandle<()>,
    world: Arc<World>,
    must_stop: Arc<AtomicBool>,
}

impl ProgressThread {
    pub(super) fn start(&self, world: &Arc<World>) -> Result<(), Error> {
        let mut running = lock(&self.0);
        if running.is_none() {
            let must_stop = Arc::new(AtomicBool::new(false));
            let shared = (world.clone(), must_stop.clone());
            let builder = std::thread::Builder::new().name("shardwright-messages".into());
            let thread = builder.spawn(move || run(&shared.0, &shared.1));
            let thread = thread.map_err(Error::system("start a thread for messages"))?;
            *running = Some(Running {
                thread,
                world: world.clone(),
                must_stop,
            });
        }
        Ok(())
    }

    /// Tells the thread that there is a new transfer.
    pub(super) fn wake(&self) {
        if let Some(running) = &*lock(&self.0) {
            running.wake();
        }
    }
}

impl Running {
    fn wake(&self) {
        self.thread.thread().unpark();
        self.world.links.machine.own_inbox().doorbell.ring();
    }
}

impl Drop for ProgressThread {
    fn drop(&mut self) {
        if let Some(running) = lock(&self.0).take() {
            running.must_stop.store(true, Release);
            running.wake();
            // A caller's buffer may own the last communicator, and be dropped on the thread itself.
            if running.thread.thread().id() != std::thread::current().id() {
                drop(running.thread.join());
            }
        }
    }
}

fn run(world: &World, must_stop: &AtomicBool) {
    let links = &world.links;
    let doorbell = &links.machine.own_inbox().doorbell;
    let avoids_network = links
        .network
        .as_ref()
        .is_some_and(|connection| !connection.network.allows_background_thread());
    let mut last_move = Instant::now();
    loop {
        let rings = doorbell.rings();
        if must_stop.load(Acquire) {
            return;
        }
        let mut messages = world.messages();
        messages.wire.avoids_network = avoids_network;
        let has_moved = messages.progress(links, &mut Lent::default());
        messages.wire.avoids_network = false;
        let is_garbage = |transfer: &mut Transfer| {
            transfer.is_detached && matches!(transfer.state, State::Over(_))
        };
        let garbage: Vec<_> = messages
            .matcher
            .transfers
            .extract_if(.., is_garbage)
            .collect();
        let has_work = messages.has_background_work();
        let sleep = messages.longest_sleep(links, last_move.elapsed());
        drop(messages);
        drop(garbage);
        if has_moved {
            last_move = Instant::now();
        } else if has_work {
            doorbell.sleep_while(|| doorbell.rings() == rings, sleep);
        } else {
            std::thread::park();
            last_move = Instant::now();
        }
    }
}

impl Messages {
    fn has_background_work(&self) -> bool {
        let is_open = |transfer: &Transfer| {
            transfer.buffer.is_some() && !matches!(transfer.state, State::Over(_))
        };
        self.matcher.transfers.iter().any(is_open)
            || !self.wire.is_idle()
            || self.outbox.has_owned()
    }

    /// How long a thread may sleep on the doorbell. That does not ring for the network, nor for
    /// room in a full inbox.
    pub(super) fn longest_sleep(&self, links: &Links, idle: Duration) -> Duration {
        let may_go_unheard = |transfer: &Transfer| match transfer.state {
            State::Over(_) => false,
            State::Moving { .. } => true,
            State::Unmatched => {
                links.network.is_some()
                    && transfer
                        .posting
                        .peer
                        .is_none_or(|peer| links.through_memory(peer).is_none())
            }
        };
        if self.outbox.has_owned()
            || !self.wire.is_idle()
            || self.matcher.transfers.iter().any(may_go_unheard)
        {
            polling_sleep(idle)
        } else {
            POLL_INTERVAL
        }
    }
}
