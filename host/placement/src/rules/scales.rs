//! The scales of a quantised weight, which follow its cut.

use super::cut::{Cutter, Problem, Section, Slicing};
use crate::{Dtype, TensorInfo};

impl Cutter<'_> {
    /// Scales are for a block, a group of inputs, a channel or the whole tensor.
    pub(super) fn scales(
        &self,
        scales: &TensorInfo,
        weight: &[u64],
        cut: Slicing,
    ) -> Result<Slicing, Problem> {
        let (Slicing::Padded(dim) | Slicing::Sections(dim, _)) = cut else {
            return Ok(Slicing::Whole);
        };
        let shape = scales.shape();
        let is_per_channel = shape.len() <= weight.len()
            && (shape.iter().zip(weight)).all(|(&len, &full)| len == 1 || len == full);
        let (side, units) = if let Some(side) = self.block_side(shape, weight, dim) {
            (side, "fp8 blocks")
        } else if is_per_channel {
            return Ok(match shape.get(dim) {
                None | Some(1) => Slicing::Whole,
                Some(_) => cut,
            });
        } else if are_groups(scales, weight) {
            (weight[dim] / shape[dim], "scale groups")
        } else {
            return Err(format!(
                "scales {shape:?} fit the weight {weight:?} neither by channel, by group nor by the config's \
                 weight_block_size"
            ));
        };
        let sections = match cut {
            _ if side == 1 => return Ok(cut),
            Slicing::Sections(_, sections) => sections,
            _ => {
                return Err(format!(
                    "a vocabulary with {units} cannot be padded and split"
                ));
            }
        };
        if matches!(sections[..], [Section { pieces: 1, .. }]) {
            return Ok(Slicing::Whole);
        }
        let mut in_units = Vec::new();
        for Section { len, pieces } in sections {
            let share = len / u64::from(pieces);
            if !share.is_multiple_of(side) {
                return Err(format!(
                    "{} {} gives each rank {share} of {len} elements in dimension {dim}, which is not a whole \
                     number of {units} of {side}",
                    self.degree, self.tp
                ));
            }
            let len = len / side;
            in_units.push(Section { len, pieces });
        }
        Ok(Slicing::Sections(dim, in_units))
    }

    /// An fp8 weight that is placed without its scales, as from a config, must not be cut inside their blocks either.
    pub(super) fn check_blocks(&self, weight: &TensorInfo, cut: &Slicing) -> Result<(), Problem> {
        let is_fp8 = matches!(
            weight.dtype(),
            Dtype::F8E4M3 | Dtype::F8E4M3Fnuz | Dtype::F8E5M2 | Dtype::F8E5M2Fnuz
        );
        let (true, Some(block), Slicing::Sections(..), [stack @ .., rows, columns]) =
            (is_fp8, self.model.fp8_block, cut, weight.shape())
        else {
            return Ok(());
        };
        let is_there = |ending: &&str| self.tensor(&format!("{}{ending}", weight.name())).is_some();
        if ["_scale_inv", "_scale"].iter().any(is_there) {
            return Ok(());
        }
        let [height, width] = block.map(|side| u64::from(side.max(1)));
        let grid = [stack, &[rows.div_ceil(height), columns.div_ceil(width)]].concat();
        let scales =
            TensorInfo::new(weight.name(), Dtype::F32, &grid).map_err(|error| error.to_string())?;
        self.scales(&scales, weight.shape(), cut.clone()).map(drop)
    }

    /// The length in `dim` of the config's blocks, if there is one scale for each.
    fn block_side(&self, scales: &[u64], weight: &[u64], dim: usize) -> Option<u64> {
        let [rows, columns] = self.model.fp8_block?;
        let matrix = weight.len().saturating_sub(2);
        let side = |dim: usize| match dim.checked_sub(matrix) {
            Some(0) => u64::from(rows.max(1)),
            Some(_) => u64::from(columns.max(1)),
            None => 1,
        };
        let grid = (0..weight.len()).map(|dim| weight[dim].div_ceil(side(dim)));
        grid.eq(scales.iter().copied()).then(|| side(dim))
    }
}

/// Whether each channel has equal groups along one dimension. Blocks are never inferred from shapes,
/// since the last one may be short. Zero points in 32-bit words also pack several channels.
fn are_groups(scales: &TensorInfo, weight: &[u64]) -> bool {
    let pairs = || scales.shape().iter().zip(weight);
    let shorter = pairs().filter(|(len, full)| len != full).count();
    scales.shape().len() == weight.len()
        && pairs().all(|(&len, &full)| (1..=full).contains(&len) && full.is_multiple_of(len))
        && (shorter == 1 || scales.dtype() == Dtype::I32)
}
