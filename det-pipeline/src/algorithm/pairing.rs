//! Which servers pair up in each round of halving and doubling, and what part of a piece each keeps.
//!
//! Where the servers are not a power of two, the first few pairs *fold*: in round 0 the second of
//! a pair hands its subtrees to the first, and it takes no part until it gets the result back. A
//! folded pair, or any other server, is a *node*. In round r, nodes pair up at distance 2^(r − 1).

use core::ops::Range;

use crate::Job;

/// Up to this many servers, the subtrees of each round are counted. Beyond that, a bound serves.
const MOST_COUNTED_SERVERS: u32 = 256;

/// The rounds of one job.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Rounds {
    /// The rounds from 1 on: the logarithm of the number of nodes.
    pub last: u8,
    /// How many of them halve.
    pub halvings: u8,
    /// How many nodes are pairs of servers.
    folds: u32,
    /// At least the most subtrees that a rank sends in one of them.
    pub parts: u8,
}

impl Rounds {
    /// `server_parts` is at least the most subtrees of one server.
    pub fn new(job: &Job<'_>, server_parts: u8) -> Self {
        let servers = job.shape.servers();
        let last = servers.ilog2() as u8;
        let rounds = Self {
            last,
            halvings: 0,
            folds: servers - (1 << last),
            parts: 1,
        };
        Self {
            parts: rounds.most_subtrees(job, server_parts),
            ..rounds
        }
    }

    fn most_subtrees(self, job: &Job<'_>, server_parts: u8) -> u8 {
        let (shape, leaves) = (job.shape, job.leaves());
        let is_regular = shape.0.is_equal() && leaves.is_equal();
        if is_regular && self.folds == 0 {
            // Runs that are twice as long have the same bound.
            return server_parts;
        }
        if shape.servers() > MOST_COUNTED_SERVERS && !shape.0.is_listed() && !leaves.is_listed() {
            let subtrees_of = |leaves: u64| (2 * leaves.max(2).ilog2()) as u8;
            let server_leaves = leaves.largest() * u64::from(shape.most_devices());
            let unit = if is_regular {
                server_leaves.trailing_zeros()
            } else {
                0
            };
            return subtrees_of(leaves.total().checked_shr(unit).unwrap_or(0)).max(server_parts);
        }
        let runs = (0..self.last).flat_map(|round| {
            let firsts = (0..1u32 << self.last).step_by(1 << round);
            firsts.map(move |node| self.first_server(node)..self.first_server(node + (1 << round)))
        });
        let counts = runs.map(|servers| job.subtrees_of_servers(servers).count() as u8);
        counts.fold(server_parts, u8::max)
    }

    /// The number of the first round: 0 if servers fold, and else 1.
    pub fn first(self) -> u8 {
        u8::from(self.folds == 0)
    }

    /// How many rounds move subtrees, and how many move results.
    pub fn counts(self) -> (u64, u64) {
        let fold = u64::from(self.folds > 0);
        (fold + u64::from(self.last), fold + u64::from(self.halvings))
    }

    fn first_server(self, node: u32) -> u32 {
        node + node.min(self.folds)
    }

    fn node(self, server: u32) -> u32 {
        if server < 2 * self.folds {
            server / 2
        } else {
            server - self.folds
        }
    }

    pub fn is_folded_away(self, server: u32) -> bool {
        server < 2 * self.folds && server % 2 == 1
    }

    /// The server that `server` deals with in `round`, if any.
    pub fn partner(self, server: u32, round: u8) -> Option<u32> {
        match round {
            0 => (server < 2 * self.folds).then_some(server ^ 1),
            _ if self.is_folded_away(server) => None,
            _ => Some(self.first_server(self.node(server) ^ 1 << (round - 1))),
        }
    }

    /// The servers whose subtrees `server` has when `round` starts.
    pub fn known_before(self, server: u32, round: u8) -> Range<u32> {
        let Some(done) = round.checked_sub(1) else {
            return server..server + 1;
        };
        let first = self.node(server) >> done << done;
        self.first_server(first)..self.first_server(first + (1 << done))
    }

    /// The part of a piece of `len` that `server` works on once `round` has run.
    pub fn segment(self, server: u32, round: u8, len: u64) -> Range<u64> {
        let (node, halvings) = (self.node(server), round.min(self.halvings));
        let start = (1..=halvings)
            .map(|round| u64::from(node >> (round - 1) & 1) * (len >> round))
            .sum();
        start..start + (len >> halvings)
    }

    /// The two servers that work on segment number `index` of a piece, if every round but the last halves.
    pub fn holders(self, index: u32) -> [u32; 2] {
        // The first round picks the highest bit of the segment by the lowest bit of the node.
        let node = (u64::from(index.reverse_bits()) >> (32 - self.halvings)) as u32;
        [node, node + (1 << self.halvings)].map(|node| self.first_server(node))
    }

    /// What arrives before `round` for each subtree, in the smallest segments.
    pub fn arrived_before(self, round: u8) -> u64 {
        (self.first()..round)
            .map(|round| 1u64 << self.halvings.saturating_sub(round))
            .sum()
    }

    /// The slots that all arriving subtrees take.
    pub fn slot_count(self) -> u64 {
        self.subtree_segments(self.last + 1)
            .div_ceil(1 << self.halvings)
    }

    /// The smallest segments that a lane receives one after another as subtrees, before `round`.
    pub fn subtree_segments(self, round: u8) -> u64 {
        self.arrived_before(round) * u64::from(self.parts)
    }

    /// The same for results.
    pub fn result_segments(self) -> u64 {
        (u64::from(self.folds > 0) << self.halvings) + (1 << self.halvings) - 1
    }
}
