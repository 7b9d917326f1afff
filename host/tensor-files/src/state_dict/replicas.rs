//! Checking that copies of one box agree.

use shardwright_reshard_math::{Region, Window};

use super::transfer::Transfer;
use super::{Buffers, StateDict, Tensor};
use crate::chunks::{CHUNK_BYTES, Chunks, bytes_of};
use crate::error::{Error, Result};
use crate::parallel;

impl StateDict {
    /// As [`StateDict::verify_replicas`], for one of `parts` shares of the tensors.
    pub(crate) fn verify_replicas_in(&self, part: usize, parts: usize) -> Result<()> {
        let share = Vec::from_iter(self.tensors.iter().skip(part).step_by(parts));
        parallel::drain(&[share.len()], |_, index, buffers| {
            self.compare_replicas(share[index], &share[index].region(), buffers)
        })
    }

    /// Compares each further copy of anything in `region` with the first.
    pub(super) fn compare_replicas(
        &self,
        tensor: &Tensor,
        region: &Region,
        buffers: &mut Buffers,
    ) -> Result<()> {
        let info = &tensor.info;
        let (tiles, copies) = tensor.pieces.split_at(tensor.tiles);
        for (copy, shared) in tensor.meeting(copies, region) {
            let first = &tiles[tiles.partition_point(|tile| tile.place() < copy.place())];
            for chunk in Chunks::new(shared, info.dtype(), CHUNK_BYTES).iter() {
                let window = Window::whole(*chunk.size());
                let len = bytes_of(info.dtype(), chunk.size().elements()) as usize;
                let (a, b) = (buffers.first.sized(len), buffers.second.sized(len));
                let transfer = |piece| Transfer::new(info, piece, &chunk, &window);
                transfer(first).run(&self.sources, a, &mut buffers.scratch)?;
                transfer(copy).run(&self.sources, b, &mut buffers.scratch)?;
                if a != b {
                    let name = info.name();
                    let [first, copy] = [first, copy].map(|piece| self.sources.label(piece.file));
                    let problem =
                        format!("the copies of tensor {name:?} in {first} and {copy} disagree");
                    return Err(Error::invalid(&self.path, problem));
                }
            }
        }
        Ok(())
    }
}
