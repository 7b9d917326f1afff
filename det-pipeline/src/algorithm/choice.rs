//! Choosing a job's form from its size and its shape. `Job::with_form` lists the rules.

use super::pairing::Rounds;
use super::parameters::{Algorithm, Medium, Slots};
use crate::{Collective, Error, Form, Job};

const SMALL_BYTES: u64 = 16 << 10;
/// The small form sends a message to every server.
const MOST_SERVERS_OF_SMALL_FORM: u32 = 16;
const PIPELINED_PIECE_BYTES: u64 = 2 << 20;
/// What a link could have carried during the latency of one round: 10 µs at 100 Gbit/s.
const ROUND_BYTES: u64 = 128 << 10;

impl<'a> Algorithm<'a> {
    pub fn new(job: &Job<'a>, medium: Medium) -> Result<Self, Error> {
        job.check()?;
        let shape = &job.shape;
        let mut algorithm = Self {
            job: *job,
            medium,
            form: Form::Serial,
            waves: shape.most_devices().div_ceil(shape.fewest_devices()).into(),
            rank_parts: 1,
            server_parts: 1,
            chunk: 0,
            piece: 0,
            rounds: Rounds::default(),
            slots: Slots::default(),
            scratch_bytes: 0,
            stages_per_pass: 0,
            stage_count: 0,
        };
        algorithm.count_parts();
        algorithm.in_best_form()
    }

    fn in_best_form(self) -> Result<Self, Error> {
        let job = &self.job;
        let servers = job.shape.servers();
        let is_all_reduce = job.collective == Collective::AllReduce;
        let can_halve = is_all_reduce
            || matches!(
                job.collective,
                Collective::ReduceScatter | Collective::AllGather
            );
        if let Some(form) = job.form {
            return self.in_form(match form {
                Form::Small | Form::Doubling if !is_all_reduce => Form::Serial,
                Form::Doubling if servers == 1 => Form::Small,
                Form::Halving if servers == 1 || !can_halve => Form::Serial,
                form => form,
            });
        }
        let bytes = job.elements * job.reduction.dtype().size();
        let fan_in = servers.max(job.shape.most_devices());
        if is_all_reduce
            && servers <= MOST_SERVERS_OF_SMALL_FORM
            && bytes.saturating_mul(fan_in.into()) <= SMALL_BYTES
        {
            return self.in_form(Form::Small);
        }
        let may_run_in_rounds = can_halve && servers >= 4;
        if is_all_reduce && may_run_in_rounds && bytes <= SMALL_BYTES {
            return self.in_form(Form::Doubling);
        }
        if servers >= 3
            && let Ok(pipelined) = self.in_form(Form::Pipelined)
            && pipelined.piece_bytes() >= PIPELINED_PIECE_BYTES
        {
            return Ok(pipelined);
        }
        let serial = self.in_form(Form::Serial);
        match may_run_in_rounds.then(|| self.in_form(Form::Halving)) {
            Some(Ok(halving)) if !serial.is_ok_and(|serial| serial.cost() <= halving.cost()) => {
                Ok(halving)
            }
            _ => serial,
        }
    }

    fn piece_bytes(&self) -> u64 {
        self.piece.saturating_mul(self.job.reduction.dtype().size())
    }

    /// The bytes that the busiest rank moves between servers, plus [`ROUND_BYTES`] a round.
    fn cost(&self) -> u128 {
        let piece = u128::from(self.piece_bytes());
        let segment = piece >> self.rounds.halvings;
        let reduces = u64::from(self.job.reduces());
        let gathers = u64::from(self.gathers());
        let (reducing, gathering) = self.rounds.counts();
        let (rounds, bytes) = if self.has_owners() {
            let segments = reduces * self.rounds.subtree_segments(self.rounds.last)
                + gathers * self.rounds.result_segments();
            // An owner deals with two holders, and a holder with a whole segment.
            let chunk = u128::from(self.chunk) * u128::from(self.job.reduction.dtype().size());
            let parts = reduces * u64::from(self.rounds.parts) + gathers;
            let with_owners = segment.max(2 * chunk) * u128::from(parts);
            (reducing, segment * u128::from(segments) + with_owners)
        } else if self.runs_in_rounds() {
            let segments =
                self.rounds.subtree_segments(self.rounds.last + 1) + self.rounds.result_segments();
            (reducing + gathering, segment * u128::from(segments))
        } else {
            let blocks = self.block_count() - 1;
            let parts = reduces * u64::from(self.server_parts) + gathers;
            (
                (reduces + gathers) * blocks,
                piece * u128::from(blocks) * u128::from(parts),
            )
        };
        let passes = self.stage_count / self.stages_per_pass;
        u128::from(passes).saturating_mul(u128::from(rounds) * u128::from(ROUND_BYTES) + bytes)
    }
}
