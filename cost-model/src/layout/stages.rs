//! Dealing layers to the stages of a pipeline.

use core::ops::Range;

use crate::{Rejection, StageLayers};

/// Which layers each of a pipeline's `pp × vpp` chunks holds. Chunk `c` runs on stage `c % pp`,
/// unless they are [folded](Stages::folded).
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
    folded: bool,
}

#[derive(Clone, Copy, Debug)]
#[allow(clippy::large_enum_variant, reason = "there is no heap")]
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
    Chosen(StageLayers),
}

/// Chunks are dealt to the stages in rounds of `pp`, and folding reverses every second round. This gives
/// the stage at a place in a round, and equally the place of a stage.
pub(crate) fn place_in_round(place: u32, round: u32, pp: u32, folded: bool) -> u32 {
    if folded && round % 2 == 1 {
        pp - 1 - place
    } else {
        place
    }
}

/// Whether there is a size for each chunk, and they add up to `layers`.
pub(crate) fn check_sizes(
    layers: u32,
    pp: u32,
    vpp: u32,
    sizes: impl ExactSizeIterator<Item = u32>,
) -> Result<(), Rejection> {
    let given = sizes.len();
    if u32::try_from(given) != Ok(check_chunks(pp, vpp, u32::MAX)?) {
        return Err(Rejection::StageCount { given, pp, vpp });
    }
    match sizes.map(u64::from).sum() {
        total if total == u64::from(layers) => Ok(()),
        total => Err(Rejection::StageLayers { total, layers }),
    }
}

/// The number of chunks, if it is from 1 to `max`.
pub(crate) fn check_chunks(pp: u32, vpp: u32, max: u32) -> Result<u32, Rejection> {
    match u64::from(pp) * u64::from(vpp) {
        0 => Err(Rejection::Zero {
            what: if pp == 0 { "pp" } else { "vpp" },
        }),
        chunks if chunks > max.into() => Err(Rejection::TooManyChunks { chunks, max }),
        chunks => Ok(chunks as u32),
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
        let ends = if vpp > 1 && pp <= layers { 2 } else { 0 };
        check_chunks(pp, vpp, layers.saturating_add(ends))?;
        Ok(Self::dealt(layers, pp, vpp, None))
    }

    /// Chunks of the given `sizes`, in the model's order. A size may be 0.
    ///
    /// # Errors
    /// If a degree is 0, there are not `pp × vpp` sizes, or they do not add up to `layers`.
    pub fn listed(layers: u32, pp: u32, vpp: u32, sizes: &'a [u32]) -> Result<Self, Rejection> {
        check_sizes(layers, pp, vpp, sizes.iter().copied())?;
        Ok(Self {
            rule: Rule::Listed(sizes),
            ..Self::dealt(layers, pp, vpp, None)
        })
    }

    /// The same chunks in DualPipeV's order: every second round of them runs back through the
    /// stages, so that with two rounds stage `i` holds chunks `i` and `2 × pp - 1 - i`.
    #[must_use]
    pub fn folded(self) -> Self {
        Self {
            folded: true,
            ..self
        }
    }

    /// For sizes that are known to be sound.
    pub(crate) fn chosen(self, sizes: StageLayers) -> Self {
        Self {
            rule: Rule::Chosen(sizes),
            ..self
        }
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
            folded: false,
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
                Rule::Chosen(ref sizes) => start + u32::from(sizes.as_slice()[chunk as usize]),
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
        let mut first = 0;
        let mut last = self.chunks - 1;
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
        self.stage_of_chunk(self.chunk_of(layer))
    }

    /// The stage that a chunk runs on.
    pub fn stage_of_chunk(&self, chunk: u32) -> u32 {
        place_in_round(chunk % self.pp, chunk / self.pp, self.pp, self.folded)
    }

    /// The stage that holds the last chunk, and so the output layer and the loss.
    pub fn last_stage(&self) -> u32 {
        self.stage_of_chunk(self.chunks - 1)
    }

    /// How many more layers it would take to make all chunks equal.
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
            Rule::Chosen(ref sizes) => sizes.iter().take(chunk as usize).sum(),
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
    pub(crate) fn has_empty_stage(&self) -> bool {
        if let Rule::Chosen(sizes) = &self.rule {
            let is_empty = |stage| {
                let mut rounds = 0..self.chunks / self.pp;
                rounds.all(|round| {
                    let chunk =
                        round * self.pp + place_in_round(stage, round, self.pp, self.folded);
                    sizes.as_slice()[chunk as usize] == 0
                })
            };
            return (1..self.pp).any(|stage| stage != self.last_stage() && is_empty(stage));
        }
        self.pp > self.layers
            || (matches!(self.rule, Rule::Balanced { .. })
                && self.chunks > 3
                && self.layers(self.chunks - 3).is_empty())
    }
}
