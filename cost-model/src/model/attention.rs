//! The kinds of attention that some layers of current models use in place of the plain one.

named_enum! {
    /// How a linear-attention layer is built.
    #[derive(Default)]
    #[non_exhaustive]
    Recurrence {
        /// The gated delta rule of Qwen3-Next and Qwen3.5.
        #[default]
        GatedDelta = "gated-delta",
        /// The delta rule with a low-rank gate for each channel, from Kimi Linear.
        ChannelDelta = "channel-delta",
        /// MiniMax's lightning attention.
        Lightning = "lightning",
        /// Mamba-2. Its groups are the key heads, and its state size is their width.
        Mamba2 = "mamba-2",
    }
}

/// Layers that carry a state of fixed size along the sequence, so that their cost is linear in its
/// length.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct LinearAttention {
    /// How they are built.
    pub kind: Recurrence,
    /// How many there are, taken to be spread evenly.
    pub layers: u32,
    /// Query and key heads.
    pub key_heads: u32,
    /// The width of each.
    pub key_dim: u32,
    /// Value heads.
    pub value_heads: u32,
    /// The width of each.
    pub value_dim: u32,
    /// Weights for each channel of the short convolution, its bias included; 0 if there is none.
    pub convolution: u32,
}

impl LinearAttention {
    /// The width of the queries, keys and values together.
    pub(crate) fn channels(&self) -> u64 {
        2 * u64::from(self.key_heads) * u64::from(self.key_dim) + self.values()
    }

    /// The width of the values, and of the gate on the output.
    pub(crate) fn values(&self) -> u64 {
        u64::from(self.value_heads) * u64::from(self.value_dim)
    }
}

/// DeepSeek's sparse attention: a light indexer scores every earlier token, and attention reads
/// only the best.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct SparseAttention {
    /// The most keys that a query attends to.
    pub top_k: u32,
    /// The layers that have an indexer. The others reuse an earlier layer's choice.
    pub indexers: u32,
    /// An indexer's heads.
    pub heads: u32,
    /// The width of each.
    pub head_dim: u32,
}

/// The heads of the layers that have no sliding window, where they differ from the others'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct GlobalHeads {
    /// The width of a head.
    pub head_dim: u32,
    /// Key and value heads.
    pub kv_heads: u32,
    /// Whether one projection gives both keys and values.
    pub keys_are_values: bool,
}
