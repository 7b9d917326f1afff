//! How far context parallelism suits each kind of attention.

/// How attention shares keys and values between heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "lowercase"))]
#[non_exhaustive]
pub enum AttentionKind {
    /// Multi-head attention.
    Mha,
    /// Grouped-query attention.
    Gqa,
    /// Multi-head latent attention.
    Mla,
}

impl AttentionKind {
    /// Reads `mla` or `gqa` in either case. Anything else gets the most cautious advice, that of
    /// multi-head.
    pub fn from_name(name: &str) -> Self {
        let known = [("mla", Self::Mla), ("gqa", Self::Gqa)];
        known
            .iter()
            .find(|(known, _)| name.eq_ignore_ascii_case(known))
            .map_or(Self::Mha, |&(_, kind)| kind)
    }

    /// The advised upper limit on `cp`: smaller keys and values can go round a longer ring.
    pub fn advised_cp_limit(self) -> u32 {
        match self {
            Self::Mha => 4,
            Self::Gqa => 8,
            Self::Mla => 16,
        }
    }
}
