//! What the steps of a `shardwright-det-pipeline` schedule cost on a cluster.

use shardwright_det_pipeline::{DType, Shape};
use shardwright_topology::{Bytes, Machine, Rank, Seconds};

use crate::Precision;

/// The type of a job's weights and activations. Under fp8 only the products are narrower.
impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Fp16 => Self::F16,
            Precision::Bf16 | Precision::Fp8 => Self::Bf16,
        }
    }
}

/// How long one transfer of a schedule takes between two ranks of `shape`. It is the price that
/// `Listing::timeline` asks for.
///
/// Each server of the shape stands on one of the machine's, in order. Inside a server, a batch has
/// a transfer with every other device, and those share the link.
///
/// ```
/// use shardwright_cost_model::transfer_time;
/// use shardwright_det_pipeline::Shape;
/// use shardwright_topology::{Bytes, Preset};
///
/// let cluster = Preset::named("ascend-a2")?.cluster();
/// let shape = Shape::new(2, 2)?;
/// let to = |rank| transfer_time(cluster.machine(), &shape, 0, rank, Bytes(1 << 20));
/// assert!(to(1) < to(2));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn transfer_time(
    machine: &Machine,
    shape: &Shape<'_>,
    from: u32,
    to: u32,
    size: Bytes,
) -> Seconds {
    let (levels, links) = (machine.levels(), machine.links());
    let [from, to] = [from, to].map(|rank| shape.server_of(rank).unwrap_or(0));
    let first_device = |server: u32| Rank(server.saturating_mul(levels.per_server().unwrap_or(1)));
    let level = levels
        .level_between(first_device(from), first_device(to))
        .unwrap_or(links.len() - 1);
    let sharers = if from == to {
        shape.ranks_of(from).len() - 1
    } else {
        1
    };
    let link = links[level];
    let sending = link.bandwidth().time_for(size).0 * sharers as f64 / link.efficiency();
    Seconds(link.latency().0 + sending)
}
