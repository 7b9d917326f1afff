//! The description of a call that ranks compare before they touch each other's data.

use std::fmt;

use shardwright_det_pipeline::{DType, Op, Order};

use crate::{ElementType, Reduce};

/// What a rank asked for. It prints as, say, `all-reduce of 5 f32 (sum, canonical order)`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call(pub(crate) [u64; 4]);

/// Every entry point that talks to other ranks has a kind of its own, even where two of them run
/// the same schedule. So two different calls are never equal by accident.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Refused,
    Barrier,
    Subgroup,
    Send,
    Receive,
    AllReduce,
    ReduceScatter,
    Reduce,
    AllGather,
    Broadcast,
    Gather,
    Scatter,
    AllToAll,
    /// The exchange of counts with which an all-to-all of unequal counts starts.
    AllToAllCounts,
    AllToAllV,
    SumOfSquares,
    Round,
}

impl Kind {
    const NAMES: [(Self, &str); 17] = [
        (Self::Refused, "nothing valid"),
        (Self::Barrier, "a barrier"),
        (Self::Subgroup, "a subgroup"),
        (Self::Send, "a transfer"),
        (Self::Receive, "a transfer"),
        (Self::AllReduce, "all-reduce"),
        (Self::ReduceScatter, "reduce-scatter"),
        (Self::Reduce, "reduce"),
        (Self::AllGather, "all-gather"),
        (Self::Broadcast, "broadcast"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::AllToAll, "all-to-all"),
        (Self::AllToAllCounts, "all-to-all with unequal counts"),
        (Self::AllToAllV, "all-to-all with unequal counts"),
        (Self::SumOfSquares, "the sum of squares"),
        (Self::Round, "a round-robin reduction"),
    ];
}

/// How a rank's data reaches the others. It decides how many barriers follow the agreement.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// Through scratch. Ranks that differ among the first three routes all fall back to this one.
    Staged,
    /// Its input and output are read in place.
    Direct,
    /// Its one buffer is read in place.
    DirectInPlace,
    /// With the agreement itself. This never equals a call on another route.
    Inline = 0x80,
}

/// The bits of a call's first word in which ranks may differ.
const NEGOTIABLE: u64 = 0x7f << 56;

/// A call with its fields named.
#[derive(Clone, Copy)]
pub struct Description {
    pub kind: Kind,
    pub element: ElementType,
    pub how: Reduce,
    pub elements: u64,
    /// The root of a collective, or the peer of a transfer: `ANY_RANK` if that may be anyone.
    pub rank: u32,
    /// The number of leaves, if a rank may have several; or the tag of a transfer.
    pub leaves_or_tag: u32,
    /// A hash of the lists that the call takes, or zero if it takes none.
    pub lists: u64,
}

impl Description {
    pub const ANY_RANK: u32 = u32::MAX;

    #[inline]
    pub fn new(kind: Kind, element: ElementType, elements: u64) -> Self {
        Self {
            kind,
            element,
            how: Reduce::default(),
            elements,
            rank: 0,
            leaves_or_tag: 0,
            lists: 0,
        }
    }

    #[inline]
    pub fn encode(&self, route: Route) -> Call {
        let class = match self.element {
            ElementType::Number(_) => 0,
            ElementType::Bool => 1,
            ElementType::Complex(_) => 2,
        };
        let part = self.element.part();
        // Accumulating f32 in f32 changes nothing, so it makes no other call.
        let is_wide = self.how.wide && part != DType::F32;
        let head = [
            self.kind as u8,
            class,
            part as u8,
            self.how.op as u8,
            self.how.order as u8,
            is_wide.into(),
            0,
            route as u8,
        ];
        let numbers = u64::from(self.rank) | u64::from(self.leaves_or_tag) << 32;
        Call([u64::from_le_bytes(head), self.elements, numbers, self.lists])
    }

    /// `None` for a call that only a newer version knows.
    fn decode(call: Call) -> Option<Self> {
        let [head, elements, numbers, lists] = call.0;
        let [kind, class, part, op, order, is_wide, ..] = head.to_le_bytes();
        let part = *DType::ALL.iter().find(|&&other| other as u8 == part)?;
        let classes = [
            ElementType::Number(part),
            ElementType::Bool,
            ElementType::Complex(part),
        ];
        let how = Reduce {
            op: *Op::ALL.iter().find(|&&other| other as u8 == op)?,
            order: *Order::ALL.iter().find(|&&other| other as u8 == order)?,
            wide: is_wide != 0,
        };
        Some(Self {
            kind: Kind::NAMES.get(usize::from(kind))?.0,
            element: *classes.get(usize::from(class))?,
            how,
            elements,
            rank: numbers as u32,
            leaves_or_tag: (numbers >> 32) as u32,
            lists,
        })
    }

    fn write_reduction(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, " ({}, {} order", self.how.op, self.how.order)?;
        if self.how.wide {
            f.write_str(", accumulated in f32")?;
        }
        if self.leaves_or_tag > 0 {
            write!(f, ", {} leaves", self.leaves_or_tag)?;
        }
        f.write_str(")")
    }
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            element,
            elements,
            rank,
            lists,
            ..
        } = *self;
        f.write_str(Kind::NAMES[kind as usize].1)?;
        match kind {
            Kind::Refused | Kind::Barrier => return Ok(()),
            Kind::Subgroup => {
                return write!(f, " of {elements} ranks whose list hashes to {lists:016x}");
            }
            Kind::AllToAllCounts => return write!(f, " of {element}"),
            _ => write!(f, " of {elements} {element}")?,
        }
        match kind {
            Kind::Receive if rank == Self::ANY_RANK => f.write_str(" from any rank")?,
            Kind::Receive | Kind::Broadcast | Kind::Scatter => write!(f, " from rank {rank}")?,
            Kind::Send | Kind::Reduce | Kind::Gather => write!(f, " to rank {rank}")?,
            _ => {}
        }
        match kind {
            Kind::AllReduce | Kind::ReduceScatter | Kind::Reduce | Kind::Round => {
                self.write_reduction(f)?
            }
            Kind::Send | Kind::Receive if self.leaves_or_tag > 0 => {
                write!(f, " with tag {}", self.leaves_or_tag)?
            }
            _ => {}
        }
        if lists != 0 {
            write!(f, " with counts that hash to {lists:016x}")?;
        }
        Ok(())
    }
}

impl Call {
    /// The call of a rank whose arguments are invalid. It sorts before all others.
    pub(crate) const REFUSED: Self = Self([Kind::Refused as u64, 0, 0, 0]);
    pub(crate) const BARRIER: Self = Self([Kind::Barrier as u64, 0, 0, 0]);

    /// As `==`, in registers: a vector comparison would stall on words that were just stored.
    #[inline]
    pub(crate) fn is(self, other: [u64; 4]) -> bool {
        (0..4).all(|word| self.0[word] == other[word])
    }

    /// What must be equal on all ranks.
    pub(crate) fn identity(mut self) -> Self {
        self.0[0] &= !NEGOTIABLE;
        self
    }

    /// Whether two ends of a transfer have one type and length.
    pub(crate) fn carries_the_same_as(self, other: Self) -> bool {
        let contents = |call| Description::decode(call).map(|end| (end.element, end.elements));
        contents(self) == contents(other)
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match Description::decode(*self) {
            Some(description) => description.fmt(f),
            None => f.write_str("something unknown"),
        }
    }
}

impl fmt::Debug for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Lets packets carry a call without making serialisation part of its public interface.
pub(super) mod as_words {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::Call;

    pub fn serialize<S: Serializer>(call: &Call, serializer: S) -> Result<S::Ok, S::Error> {
        call.0.serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Call, D::Error> {
        Deserialize::deserialize(deserializer).map(Call)
    }
}

/// A call and the rank that made it: one side of a mismatch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct RankCall {
    #[serde(with = "as_words")]
    pub call: Call,
    pub rank: u32,
}

impl RankCall {
    pub fn mismatch(self, other: Self) -> crate::Error {
        crate::Error::Mismatch {
            rank: self.rank,
            call: self.call,
            other_rank: other.rank,
            other_call: other.call,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Kind;

    #[test]
    fn each_kind_is_listed_at_its_own_number() {
        assert!(
            Kind::NAMES
                .iter()
                .enumerate()
                .all(|(number, &(kind, _))| kind as usize == number)
        );
        assert_eq!(Kind::NAMES.len(), Kind::Round as usize + 1);
    }
}
