//! Element types and partitions of `shardwright-det-pipeline`.

use shardwright_det_pipeline::{DType, Partition};

use crate::{ElementSize, Shard, Split};

impl From<DType> for ElementSize {
    fn from(dtype: DType) -> Self {
        Self::from_bytes(dtype.size() as u16)
    }
}

impl Shard<'_> {
    /// How the positions along mesh axis `axis` share the array that they make up together: the
    /// counts of FSDP's reduce-scatter of its gradient, and of its all-gather.
    ///
    /// `None` unless `axis` makes the innermost cut of dimension 0, by [`Split::chunks`].
    ///
    /// ```
    /// use shardwright_reshard_math::{Layout, Mesh, Split};
    ///
    /// // Tensor parallelism halves the columns, and FSDP cuts the rows three ways.
    /// let layout = Layout::new(&[7, 20], Mesh::new(&[3, 2])?, &[Split::chunks(1, 1), Split::chunks(0, 0)])?;
    /// let counts = layout.shard(5)?.partition(0).unwrap();
    /// assert_eq!([0, 1, 2].map(|part| counts.count(part)), [30, 30, 10]);
    /// # Ok::<(), shardwright_reshard_math::LayoutError>(())
    /// ```
    pub fn partition(&self, axis: usize) -> Option<Partition<'static>> {
        let layout = self.layout;
        if *layout.splits_of(0).last()? != Split::chunks(0, axis) {
            return None;
        }
        let outer = layout.splits_of(0).filter(|split| split.axis != axis);
        let rows = outer.fold(layout.shape()[0], |len, split| {
            split.shard_len(len, layout.shards(split), self.coords[split.axis])
        });
        let row_len = self.shape()[1..].iter().product();
        Partition::rows(rows, row_len, layout.mesh().sizes()[axis]).ok()
    }
}
