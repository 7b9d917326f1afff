//! How tensor parallelism cuts a tensor, and on which pipeline stage it lies.

/// Which side of a layer is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CutKind {
    /// Its outputs, and its bias.
    Column,
    /// Its inputs. The bias is copied.
    Row,
    /// None: every rank has all of it.
    Copy,
    /// The tokens, once they are padded.
    Vocabulary,
    /// It is copied if it is one head wide, and cut with the heads otherwise.
    HeadNorm,
}

/// How tensor parallelism cuts a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// Which side.
    pub kind: CutKind,
    /// The weight's dimension to cut, if it is not stored `[out, in]`.
    pub dim: Option<usize>,
    /// How many equal parts are fused in it, unless it is cut by [`Heads`].
    pub parts: u32,
    /// Whether the parts are interleaved: each head of the part with the fewest starts a group.
    pub grouped: bool,
    /// Whether the weight may also be stored `[in, out]`.
    pub may_be_transposed: bool,
    /// Whether dimension 0 counts experts.
    pub stacked_experts: bool,
    /// For a vocabulary: whether it is the one that tied embeddings share.
    pub tied: bool,
}

impl Cut {
    /// The cut of one plain matrix or vector.
    pub const fn new(kind: CutKind) -> Self {
        Self {
            kind,
            dim: None,
            parts: 1,
            grouped: false,
            may_be_transposed: false,
            stacked_experts: false,
            tied: true,
        }
    }
}

/// Whose heads one fused part of a tensor has. A head is never cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Heads {
    /// The query heads.
    Query,
    /// The key and value heads, which ranks copy once there are more ranks than heads.
    Kv,
    /// The key heads of linear attention.
    LinearKey,
    /// Its value heads.
    LinearValue,
    /// One number for each of those.
    LinearStep,
    /// So many.
    Count(u32),
    /// Groups of any width, as many as [`ModelConfig::size`](crate::ModelConfig::size) gives for this key.
    Groups(&'static str),
}

/// The pipeline stage of a tensor that is in no layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// With the embedding.
    First,
    /// With the output layer.
    Last,
    /// Every stage.
    All,
}
