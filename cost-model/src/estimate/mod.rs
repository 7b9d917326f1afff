//! What a layout costs.

pub(crate) mod activations;
mod answers;
pub(crate) mod caveats;
pub(crate) mod compute;
pub(crate) mod contents;
pub(crate) mod deterministic;
pub(crate) mod exchange;
pub(crate) mod layer;
pub(crate) mod memory;
pub(crate) mod network;
pub(crate) mod recipe;
pub(crate) mod split;
pub(crate) mod time;
#[cfg(feature = "alloc")]
pub(crate) mod timeline;

use shardwright_topology::{Bytes, Seconds};

use crate::Layout;

macro_rules! breakdown {
    ($(#[$meta:meta])* $type:ident of $unit:ident { $($(#[$field_meta:meta])* $field:ident,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[non_exhaustive]
        pub struct $type {
            $($(#[$field_meta])* pub $field: $unit,)+
        }

        impl $type {
            /// Each part, with its field's name.
            pub fn parts(&self) -> impl Iterator<Item = (&'static str, $unit)> + Clone + use<> {
                [$((stringify!($field), self.$field)),+].into_iter()
            }
        }
    };
}

breakdown! {
    /// Where a step's time goes on the slowest stage. Communication counts only as far as it is not
    /// hidden.
    StepTime of Seconds {
        /// Matrix products, forward and backward.
        matmul,
        /// Attention.
        attention,
        /// Memory-bound work: norms, activations, residuals, the loss and adding up gradients.
        elementwise,
        /// Computing activations again.
        recompute,
        /// Waiting for the host to launch kernels.
        launch,
        /// Tensor-parallel collectives.
        tp,
        /// Context-parallel exchanges.
        cp,
        /// Sending tokens to experts and back.
        ep,
        /// Passing activations between stages.
        pp,
        /// Waiting while the pipeline fills and drains.
        bubble,
        /// Summing gradients and gathering weights.
        dp,
        /// The optimizer's step, and whatever else happens once in a step.
        optimizer,
        /// Copies to and from the host.
        offload,
    }
}

impl StepTime {
    /// The whole step.
    pub fn total(&self) -> Seconds {
        Seconds(self.parts().map(|(_, part)| part.0).sum())
    }
}

breakdown! {
    /// What fills a device of the fullest stage at its peak.
    MemoryUse of Bytes {
        /// The weights that it keeps, in 16 bits or in fp8.
        weights,
        /// The gradients that it keeps.
        gradients,
        /// Adam's two moments and the master weights.
        optimizer,
        /// Activations of the micro-batches in flight.
        activations,
        /// Logits and the loss's working space.
        logits,
        /// Sharded weights and gradients, while they are whole.
        gathered,
        /// Buffers for communication, and kernels' working space.
        buffers,
    }
}

impl MemoryUse {
    /// The peak.
    pub fn total(&self) -> Bytes {
        let sizes = self.parts().map(|(_, part)| part.0);
        Bytes(sizes.fold(0, u64::saturating_add))
    }
}

/// The predicted time and memory of one layout. The default value is only a filler for the slice of
/// a search.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Estimate {
    /// The layout.
    pub layout: Layout,
    /// The data-parallel degree that it leaves.
    pub dp: u32,
    /// Micro-batches that a pipeline runs in a step.
    pub micro_batches: u32,
    /// The step's time.
    pub time: StepTime,
    /// The peak memory.
    pub memory: MemoryUse,
    /// What that peak must stay within.
    pub usable_memory: Bytes,
    /// Whether the pipeline has more stages than the model can fill.
    pub empty_stages: bool,
    /// [`Planner::model_flops`](crate::Planner::model_flops) over what the devices' 16-bit peak
    /// could do in the step.
    pub mfu: f64,
}

impl Estimate {
    /// Whether the peak is within the usable memory, and the model fills the pipeline.
    pub fn fits(&self) -> bool {
        self.memory.total() <= self.usable_memory && !self.empty_stages
    }

    /// The usable memory left at the peak, in GiB. It is negative if the layout does not fit.
    pub fn headroom_gib(&self) -> f64 {
        self.usable_memory.gib() - self.memory.total().gib()
    }
}
