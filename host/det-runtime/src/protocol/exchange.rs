//! The messages of one step of a collective, on the group's own channel.

use std::sync::Arc;

use shardwright_det_pipeline::lowered::Direction;

use super::Group;
use super::watch::{Goal, Watch};
use crate::Error;
use crate::network::{Buffer, End, Request};
use crate::options::{POLL_INTERVAL, pause_polling};

const POLLS_PER_YIELD: u64 = 32;

pub struct Message {
    pub direction: Direction,
    peer: u32,
    pub request: Request,
}

#[derive(Default)]
pub struct Exchange {
    pub messages: Vec<Message>,
}

impl Exchange {
    /// Starts a message to or from another server.
    pub fn post(
        &mut self,
        group: &Group,
        direction: Direction,
        peer: u32,
        buffer: Buffer,
    ) -> Result<(), Error> {
        let network = group.world.links.network.as_ref();
        let connection = network.expect("a network between servers");
        let world_rank = group.roster.world_rank(peer);
        let end = match direction {
            Direction::Send => End::SendTo(world_rank),
            Direction::Receive => End::ReceiveFrom(world_rank),
        };
        let posted = connection.post(end, group.id, buffer);
        let request = posted.map_err(|cause| group.fail_in_network(world_rank, &cause))?;
        self.messages.push(Message {
            direction,
            peer,
            request,
        });
        Ok(())
    }

    /// Waits until all messages are complete.
    pub fn wait(&mut self, group: &Arc<Group>) -> Result<(), Error> {
        let mut watch = None;
        let mut polls = 0u64;
        let mut is_long = false;
        for Message { peer, request, .. } in &mut self.messages {
            let failed = |cause| group.fail_in_network(group.roster.world_rank(*peer), &cause);
            while !request.is_complete().map_err(failed)? {
                polls += 1;
                // MPI may yield in every poll. Another yield after each would halve how often we look.
                if !is_long && !polls.is_multiple_of(POLLS_PER_YIELD) {
                    continue;
                }
                let watch = watch.get_or_insert_with(|| Watch::new(group));
                watch.check(Goal::Collective, [*peer].into_iter())?;
                let waited = watch.waited();
                is_long = waited >= POLL_INTERVAL;
                pause_polling(waited);
            }
        }
        Ok(())
    }
}
