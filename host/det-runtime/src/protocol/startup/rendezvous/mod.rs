//! How the processes of one machine find each other, and come to share memory.
//!
//! The lowest rank listens, and each other rank greets it. It answers with the job's memory, the
//! rank joins that and says that it is ready, and once all are, they are told to start. At any
//! point, all may be told instead why the job cannot start.

mod first;
mod message;

use shardwright_det_pipeline::Shape;

use super::{JobName, Waiting};
use crate::launch::host::ProcessTimes;
use crate::local::Machine;
use crate::local::shm::{Listener, Socket};
use crate::options::{Deadline, POLL_INTERVAL};
use crate::{Error, Options};
use message::{Greeting, LINGER, Message, RETRY_INTERVAL, Refusal, Settings, receive, send};

/// Joins the processes that have these `ranks`, as the one at place `me` among them.
pub fn meet(
    job: JobName<'_>,
    ranks: &[u32],
    me: usize,
    shape: Shape<'_>,
    options: &Options,
) -> Result<Machine, Error> {
    Machine::check_size(ranks.len())?;
    let deadline = &mut options.deadline();
    let mut own = Greeting {
        settings: Settings::new(shape, options),
        index: me,
        remaining_timeout: deadline.remaining(),
        process: std::process::id(),
        times: ProcessTimes::now(),
    };
    loop {
        if me == 0
            && let Some(listener) = Listener::bind(job.text)?
        {
            return first::gather(listener, job, ranks, own, deadline);
        }
        // A second rank 0 greets the first, so that both are refused.
        if let Some(socket) = Socket::connect(job.text)? {
            own.remaining_timeout = deadline.remaining();
            return visit(&socket, ranks, own, deadline);
        }
        if deadline.has_passed()? {
            return Err(Refusal::Late(ranks[0]).into_error(deadline));
        }
        (job.check)(Waiting::ForFirstRank(deadline.waited()))?;
        std::thread::sleep((deadline.waited() / 8).clamp(RETRY_INTERVAL, POLL_INTERVAL));
    }
}

fn visit(
    socket: &Socket,
    ranks: &[u32],
    own: Greeting,
    deadline: &mut Deadline,
) -> Result<Machine, Error> {
    send(socket, &Message::Greeting(own), &[], deadline)?;
    let mut machine = None;
    loop {
        while !socket.is_readable(POLL_INTERVAL)? {
            if deadline.has_passed()? && deadline.waited() > deadline.timeout() + LINGER {
                return Err(Refusal::Late(ranks[0]).into_error(deadline));
            }
        }
        let (message, descriptors) = receive(socket)?;
        match (message, descriptors.try_into(), machine.take()) {
            (Some(Message::Welcome), Ok(descriptors), None) => {
                let scratch_bytes = own.settings.scratch_bytes;
                let joined =
                    Machine::join_shared(descriptors, ranks.len(), own.index, scratch_bytes);
                let report = match &joined {
                    Ok(_) => Message::Ready,
                    Err(error) => Message::Refusal(Refusal::because_of(error, ranks[own.index])),
                };
                send(socket, &report, &[], deadline)?;
                machine = Some(joined?);
            }
            (Some(Message::Start), _, Some(machine)) => return Ok(machine),
            (Some(Message::Refusal(refusal)), ..) => return Err(refusal.into_error(deadline)),
            _ => return Err(Refusal::Gone(ranks[0]).into_error(deadline)),
        }
    }
}
