//! Checking that copies of one box agree, and that its records are sound.

use shardwright_reshard_math::{Region, Window};

use super::transfer::Transfer;
use super::{Buffers, StateDict, Tensor};
use crate::chunks::{CHUNK_BYTES, Chunks, bytes_of};
use crate::error::{Error, Result};
use crate::parallel;
use crate::view::Piece;

fn stored(tensor: &Tensor) -> impl Iterator<Item = &Piece> {
    tensor
        .pieces
        .iter()
        .filter(|piece| super::computed::is_file(piece.file))
}

impl StateDict {
    /// Compares the copies and verifies the checksums in one of `parts` shares of the tensors.
    pub(crate) fn verify_part(&self, part: usize, parts: usize) -> Result<()> {
        let share = Vec::from_iter(self.tensors.iter().skip(part).step_by(parts));
        parallel::drain(&[share.len()], |_, index, buffers| {
            let tensor = share[index];
            self.compare_replicas(tensor, &tensor.region(), buffers)?;
            stored(tensor).try_for_each(|piece| {
                self.sources
                    .verify_record(piece.file, piece.offset, &mut buffers.first)
            })
        })
    }

    /// Leaves the tensors' checksums to [`verify_part`](Self::verify_part), so that processes which each read a
    /// slice of a record do not each read the rest too.
    pub(crate) fn leave_checksums_to_checks(&self) {
        for piece in self.tensors.iter().flat_map(stored) {
            self.sources.checksums(piece.file).delegate(piece.offset);
        }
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
