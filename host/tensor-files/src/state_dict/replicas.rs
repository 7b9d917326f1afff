//! Checking that copies of one box agree.

use shardwright_reshard_math::{Region, Window};

use super::{Buffers, StateDict, Tensor};
use crate::chunks::{Chunks, corresponding};
use crate::error::{Error, Result};
use crate::parallel;
use crate::view::Piece;

impl StateDict {
    /// As [`StateDict::verify_replicas`], for one of `parts` shares of the tensors.
    pub(crate) fn verify_replicas_in(&self, part: usize, parts: usize) -> Result<()> {
        let share = Vec::from_iter(self.tensors.iter().skip(part).step_by(parts));
        parallel::drain(&[share.len()], |_, index, buffers| {
            let tensor = share[index];
            self.compare_replicas(tensor, &Region::whole(tensor.info.dims()), buffers)
        })
    }

    /// Compares each further copy of anything in `region` with the first.
    pub(super) fn compare_replicas(
        &self,
        tensor: &Tensor,
        region: &Region,
        buffers: &mut Buffers,
    ) -> Result<()> {
        let (tiles, copies) = tensor.pieces.split_at(tensor.tiles);
        for (copy, shared) in self.meeting(tensor, copies, region) {
            let first = &tiles[tiles.partition_point(|tile| tile.place() < copy.place())];
            if !self.agree(tensor, [first, copy], &shared, buffers)? {
                let [first, copy] = [first, copy].map(|piece| self.sources.label(piece.file));
                let problem = format!(
                    "the copies of tensor {:?} in {first} and {copy} disagree",
                    tensor.info.name()
                );
                return Err(Error::invalid(&self.path, problem));
            }
        }
        Ok(())
    }

    fn agree(
        &self,
        tensor: &Tensor,
        pieces: [&Piece; 2],
        region: &Region,
        buffers: &mut Buffers,
    ) -> Result<bool> {
        for chunk in Chunks::new(*region.size(), tensor.info.dtype()).iter() {
            let part = corresponding(&chunk.region, &Region::whole(*region.size()), region);
            let window = Window::whole(*part.size());
            let (first, second) = (
                buffers.first.sized(chunk.bytes),
                buffers.second.sized(chunk.bytes),
            );
            self.read_piece(
                tensor,
                pieces[0],
                &part,
                &window,
                first,
                &mut buffers.scratch,
            )?;
            self.read_piece(
                tensor,
                pieces[1],
                &part,
                &window,
                second,
                &mut buffers.scratch,
            )?;
            if first != second {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
