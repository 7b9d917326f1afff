//! Dealing layers to the stages of a pipeline.

use core::ops::Range;

use crate::Rejection;

/// Which layers each of a pipeline's `pp × vpp` chunks holds. Chunk `c` runs on stage `c % pp`.
///
/// Estimates, launch flags and checkpoints all ask this type.
/// [`Planner::stages`](crate::Planner::stages) gives the one that an estimate assumes.
///
/// ```
/// use shardwright_cost_model::Stages;
///
/// let even = Stages::even(10, 4, 1)?;
/// assert!(even.chunks().eq([0..2, 2..5, 5..8, 8..10]));
///
/// let chosen = Stages::listed(10, 2, 2, &[1, 3, 3, 3])?;
/// assert_eq!([0, 1, 4, 9].map(|layer| chosen.stage_of(layer)), [0, 1, 0, 1]);
/// # Ok::<(), shardwright_cost_model::Rejection>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Stages<'a> {
    layers: u32,
    pp: u32,
    chunks: u32,
    rule: Rule<'a>,
}

#[derive(Clone, Copy, Debug)]
enum Rule<'a> {
    /// The fewest layers in a chunk, and the first of the chunks that have one more.
    Even {
        fewest: u32,
        first_longer: u32,
    },
    /// A chunk's share of the work in layers, when the projection to the vocabulary counts as work.
    Balanced {
        share: f64,
    },
    Listed(&'a [u32]),
}

fn chunk_count(pp: u32, vpp: u32) -> Result<u32, Rejection> {
    match (pp, vpp) {
        (0, _) => Err(Rejection::Zero { what: "pp" }),
        (_, 0) => Err(Rejection::Zero { what: "vpp" }),
        _ => pp.checked_mul(vpp).ok_or(Rejection::TooManyChunks {
            chunks: u64::from(pp) * u64::from(vpp),
            max: u32::MAX,
        }),
    }
}

impl<'a> Stages<'a> {
    /// Chunks that differ by at most one layer. Spare layers go late, where fewer micro-batches are
    /// in flight, but not beside the loss: 10 over 4 is 2, 3, 3, 2. vLLM deals them the same way.
    ///
    /// # Errors
    /// If a degree is 0, or the layers cannot fill the chunks. When interleaving, the embedding and
    /// the loss may each be a chunk of their own.
    pub fn even(layers: u32, pp: u32, vpp: u32) -> Result<Self, Rejection> {
        let chunks = chunk_count(pp, vpp)?;
        let max = if vpp > 1 && pp <= layers {
            layers.saturating_add(2)
        } else {
            layers
        };
        if chunks > max {
            return Err(Rejection::TooManyChunks {
                chunks: chunks.into(),
                max,
            });
        }
        Ok(Self::dealt(layers, pp, vpp, None))
    }

    /// Chunks of the given `sizes`, in the model's order. A size may be 0.
    ///
    /// # Errors
    /// If a degree is 0, there are not `pp × vpp` sizes, or they do not add up to `layers`.
    pub fn listed(layers: u32, pp: u32, vpp: u32, sizes: &'a [u32]) -> Result<Self, Rejection> {
        let chunks = chunk_count(pp, vpp)?;
        if u32::try_from(sizes.len()) != Ok(chunks) {
            let given = sizes.len();
            return Err(Rejection::StageCount { given, pp, vpp });
        }
        let total = sizes.iter().copied().map(u64::from).sum();
        if total != u64::from(layers) {
            return Err(Rejection::StageLayers { total, layers });
        }
        Ok(Self {
            layers,
            pp,
            chunks,
            rule: Rule::Listed(sizes),
        })
    }

    /// For degrees that are known to be sound. `head` is the work of the projection to the
    /// vocabulary, in layers, if the framework counts it.
    pub(crate) fn dealt(layers: u32, pp: u32, vpp: u32, head: Option<f64>) -> Self {
        let chunks = pp * vpp;
        let rule = match head {
            Some(head) => Rule::Balanced {
                share: (f64::from(layers) + head) / f64::from(chunks),
            },
            None => Rule::Even {
                fewest: layers / chunks,
                first_longer: chunks - 1 - layers % chunks,
            },
        };
        Self {
            layers,
            pp,
            chunks,
            rule,
        }
    }

    /// The layers of each chunk, in order.
    pub fn chunks(&self) -> impl ExactSizeIterator<Item = Range<u32>> + Clone + use<'a> {
        let stages = *self;
        let mut end = 0;
        (0..self.chunks).map(move |chunk| {
            let start = end;
            end = match stages.rule {
                Rule::Listed(sizes) => start + sizes[chunk as usize],
                _ => stages.start(chunk + 1),
            };
            start..end
        })
    }

    /// How many layers each chunk has, in order.
    pub fn sizes(&self) -> impl ExactSizeIterator<Item = u32> + Clone + use<'a> {
        self.chunks().map(|layers| layers.end - layers.start)
    }

    /// The chunk that holds a layer. One past the model's count, such as DeepSeek's prediction
    /// layer, is in the last.
    pub fn chunk_of(&self, layer: u32) -> u32 {
        let (mut first, mut last) = (0, self.chunks - 1);
        while first < last {
            let middle = first + (last - first).div_ceil(2);
            if self.start(middle) <= layer {
                first = middle;
            } else {
                last = middle - 1;
            }
        }
        first
    }

    /// The stage that holds a layer.
    pub fn stage_of(&self, layer: u32) -> u32 {
        self.chunk_of(layer) % self.pp
    }

    /// How many layers the model is short of giving every chunk as many as the even rule's longest.
    pub(crate) fn shortfall(&self) -> u32 {
        self.layers.next_multiple_of(self.chunks) - self.layers
    }

    pub(crate) fn start(&self, chunk: u32) -> u32 {
        match self.rule {
            _ if chunk == self.chunks => self.layers,
            Rule::Even {
                fewest,
                first_longer,
            } => chunk * fewest + chunk.saturating_sub(first_longer),
            _ if chunk == 0 => 0,
            // A chunk ends with the layer that brings the work so far up to its share.
            Rule::Balanced { share } => ((share * f64::from(chunk) - 0.01) as u32 + 1)
                .max(chunk)
                .min(self.layers),
            Rule::Listed(sizes) => sizes[..chunk as usize].iter().sum(),
        }
    }

    pub(crate) fn layers(&self, chunk: u32) -> Range<u32> {
        self.start(chunk)..self.start(chunk + 1)
    }

    /// Under the even rule, the first stage that has a spare layer more than stage 0.
    pub(crate) fn first_longer_stage(&self) -> Option<u32> {
        match self.rule {
            Rule::Even { first_longer, .. } => Some(first_longer % self.pp),
            _ => None,
        }
    }

    /// Whether a stage would have nothing to do. When work is balanced, the head and the loss can
    /// each fill one.
    pub(crate) fn starves(&self) -> bool {
        self.pp > self.layers
            || (matches!(self.rule, Rule::Balanced { .. })
                && self.chunks > 3
                && self.layers(self.chunks - 3).is_empty())
    }
}
