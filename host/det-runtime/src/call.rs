//! The description of a call that ranks compare before they touch each other's data.

use std::fmt;

use shardwright_det_pipeline::{Collective, DType, Op, Order, Partition, Reduction};

/// What a rank asked for. It prints as, say, `all-reduce of 5 f32 (sum, canonical order)`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call(pub(crate) [u64; 4]);

#[derive(Clone, Copy)]
enum Kind {
    Refused,
    Barrier,
    Message,
    AllReduce,
    ReduceScatter,
    AllGather,
    Broadcast,
}

const KIND_NAMES: [&str; 7] = [
    "nothing valid",
    "a barrier",
    "a transfer",
    "all-reduce",
    "reduce-scatter",
    "all-gather",
    "broadcast",
];

// The first word holds one byte each for the kind, the type, the operation, the order and these.
const WIDE: u64 = 1 << 32;
/// How the buffers are passed. Ranks may differ in that, and then all take the staged path.
const DIRECT: u64 = 1 << 40;
const DIRECT_IN_PLACE: u64 = 1 << 41;

/// FNV-1a over words: stable across builds, as ranks may run different ones.
pub(crate) fn fingerprint(words: impl IntoIterator<Item = u64>) -> u64 {
    let bytes = words.into_iter().flat_map(u64::to_le_bytes);
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

impl Call {
    pub(crate) const REFUSED: Self = Self([Kind::Refused as u64, 0, 0, 0]);
    pub(crate) const BARRIER: Self = Self([Kind::Barrier as u64, 0, 0, 0]);

    pub(crate) fn message(dtype: DType, elements: usize) -> Self {
        Self([
            Kind::Message as u64 | (dtype as u64) << 8,
            elements as u64,
            0,
            0,
        ])
    }

    #[inline]
    pub(crate) fn collective(
        collective: Collective,
        reduction: Reduction,
        order: Order,
        elements: u64,
    ) -> Self {
        let (kind, root) = match collective {
            Collective::AllReduce => (Kind::AllReduce, 0),
            Collective::ReduceScatter => (Kind::ReduceScatter, 0),
            Collective::Broadcast { root } => (Kind::Broadcast, root),
            _ => (Kind::AllGather, 0),
        };
        let wide = if reduction.partial_dtype() == reduction.dtype() {
            0
        } else {
            WIDE
        };
        let bytes = [
            kind as u8,
            reduction.dtype() as u8,
            reduction.op() as u8,
            order as u8,
        ];
        Self([
            u64::from(u32::from_le_bytes(bytes)) | wide,
            elements,
            root.into(),
            0,
        ])
    }

    /// Adds how elements or leaves are dealt to the ranks.
    pub(crate) fn with_runs(mut self, runs: Partition<'_>) -> Self {
        let counts = (0..runs.parts()).map(|part| runs.count(part));
        self.0[3] = fingerprint(counts.chain([self.0[3]]));
        self
    }

    /// As `==`, in registers: a vector comparison would stall on words that were just stored.
    #[inline]
    pub(crate) fn is(self, other: Self) -> bool {
        (0..4).all(|word| self.0[word] == other.0[word])
    }

    pub(crate) fn with_leaves(mut self, leaves: Partition<'_>) -> Self {
        self.0[2] = leaves.total();
        self.with_runs(leaves)
    }

    pub(crate) fn with_direct_access(mut self, in_place: bool) -> Self {
        self.0[0] |= if in_place {
            DIRECT | DIRECT_IN_PLACE
        } else {
            DIRECT
        };
        self
    }

    pub(crate) fn without_access(mut self) -> Self {
        self.0[0] &= !(DIRECT | DIRECT_IN_PLACE);
        self
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [head, elements, root_or_leaves, runs] = self.0;
        let [kind, dtype, op, order, ..] = head.to_le_bytes();
        let is = |kinds: &[Kind]| kinds.iter().any(|&other| other as u8 == kind);
        f.write_str(
            KIND_NAMES
                .get(usize::from(kind))
                .unwrap_or(&"something unknown"),
        )?;
        if is(&[Kind::Refused, Kind::Barrier]) {
            return Ok(());
        }
        let dtype = DType::ALL.iter().find(|&&other| other as u8 == dtype);
        write!(
            f,
            " of {elements} {}",
            dtype.map_or("?", |dtype| dtype.name())
        )?;
        if is(&[Kind::Broadcast]) {
            write!(f, " from rank {root_or_leaves}")?;
        } else if is(&[Kind::AllReduce, Kind::ReduceScatter]) {
            let op = Op::ALL
                .iter()
                .find(|&&other| other as u8 == op)
                .map_or("?", |op| op.name());
            let order = Order::ALL.iter().find(|&&other| other as u8 == order);
            write!(
                f,
                " ({op}, {} order",
                order.map_or("?", |order| order.name())
            )?;
            if head & WIDE != 0 {
                f.write_str(", accumulated in f32")?;
            }
            if root_or_leaves > 0 {
                write!(f, ", {root_or_leaves} leaves")?;
            }
            f.write_str(")")?;
        }
        if runs != 0 {
            write!(f, " with counts that hash to {runs:016x}")?;
        }
        Ok(())
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
