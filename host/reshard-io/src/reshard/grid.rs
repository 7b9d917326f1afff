//! The ranks of the output: tp fastest, then data parallelism, then pp, as in Megatron.
//!
//! Expert parallelism and FSDP are two meshes over the same data-parallel ranks.

use std::ops::Range;

use shardwright_reshard_math::Mesh;

use super::ReshardOptions;
use crate::error::{Error, Result};
use crate::formats::manifest::Degrees;

/// One file for each.
const MAX_RANKS: u32 = 65_536;

/// The axis of both meshes that tensor parallelism cuts along.
pub(super) const TP_AXIS: usize = 2;
/// The axes of the dense mesh are replicas, FSDP and TP.
pub(super) const DENSE_FSDP_AXIS: usize = 1;
/// Those of the experts' mesh are FSDP, EP and TP.
pub(super) const EXPERT_FSDP_AXIS: usize = 0;
pub(super) const EP_AXIS: usize = 1;

#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    pub tp: u32,
    pub pp: u32,
    pub ep: u32,
    pub fsdp: u32,
    /// Both meshes are of one pipeline stage.
    pub dense: Mesh,
    pub experts: Mesh,
}

impl Grid {
    pub fn new(options: &ReshardOptions) -> Result<Self> {
        let [tp, pp, ep, fsdp] =
            [options.tp, options.pp, options.ep, options.fsdp].map(|degree| degree.unwrap_or(1));
        let degrees = format!("tp {tp}, pp {pp}, ep {ep} and fsdp {fsdp}");
        if [tp, pp, ep, fsdp].contains(&0) {
            return Err(Error::options(format!(
                "every degree must be at least 1, but they are {degrees}"
            )));
        }
        let most_dp = MAX_RANKS / tp / pp;
        let dp = (fsdp..=most_dp)
            .step_by(fsdp as usize)
            .find(|dp| dp.is_multiple_of(ep));
        let dp = dp.ok_or_else(|| {
            Error::options(format!(
                "{degrees} need more than the limit of {MAX_RANKS} ranks"
            ))
        })?;
        let mesh = |sizes: [u32; 3]| Mesh::new(&sizes).map_err(Error::options);
        Ok(Self {
            tp,
            pp,
            ep,
            fsdp,
            dense: mesh([dp / fsdp, fsdp, tp])?,
            experts: mesh([dp / ep, ep, tp])?,
        })
    }

    pub fn ranks(&self) -> u32 {
        self.pp * self.dense.positions()
    }

    /// A rank's stage, and its position in the meshes.
    pub fn locate(&self, rank: u32) -> (u32, u32) {
        (rank / self.dense.positions(), rank % self.dense.positions())
    }

    pub fn expert_group(&self, position: u32) -> u32 {
        position / self.tp % self.ep
    }

    pub fn degrees(&self) -> Degrees {
        [
            ("tp", self.tp),
            ("pp", self.pp),
            ("ep", self.ep),
            ("fsdp", self.fsdp),
        ]
        .map(|(name, degree)| (name.into(), degree))
        .into()
    }

    /// vLLM's rule: spare layers go to the stages before the last, going backwards. Layers past
    /// the config's count, such as DeepSeek's prediction layer, go to the last.
    pub fn stage_of(&self, layer: u32, layers: u32) -> u32 {
        let longer = self.pp - 1 - layers % self.pp..self.pp - 1;
        share_of(layer, layers / self.pp, longer).min(self.pp - 1)
    }

    /// vLLM's rule: consecutive runs, with the spare experts on the first ranks.
    pub fn group_of(&self, expert: u32, experts: u32) -> u32 {
        share_of(expert, experts / self.ep, 0..experts % self.ep)
    }
}

/// Whose share holds `item`, if shares have `size` items and those in `longer` have one more.
fn share_of(item: u32, size: u32, longer: Range<u32>) -> u32 {
    let (item, size) = (u64::from(item), u64::from(size));
    let (before, count) = (
        u64::from(longer.start) * size,
        u64::from(longer.end - longer.start),
    );
    let spare_before = (item.saturating_sub(before) + 1) / (size + 1);
    ((item - spare_before.min(count)) / size) as u32
}
