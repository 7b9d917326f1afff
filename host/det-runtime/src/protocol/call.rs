//! The description of a call that ranks compare before they touch each other's data.

use std::fmt;

use serde::{Deserialize, Serialize};
use shardwright_det_pipeline::{Collective, DType, Op, Order};

use crate::{ElementType, Reduce};

/// What a rank asked for. It prints as, say, `all-reduce of 5 f32 (sum, canonical order)`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Call(pub(crate) [u64; 4]);

/// Every entry point that talks to other ranks has a kind of its own, even where two of them run
/// the same schedule. So two different calls are never equal by accident.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Refused,
    Barrier,
    Subgroup,
    Send {
        to: u32,
    },
    /// `from` is [`ANY_RANK`] if the sender may be anyone.
    Receive {
        from: u32,
    },
    /// The exchange of counts with which an all-to-all of unequal counts starts.
    AllToAllCounts,
    SumOfSquares,
    Round,
    Collective(Collective),
}

pub const ANY_RANK: u32 = u32::MAX;

impl Kind {
    /// Every kind but the collectives. Those that name a rank get this one.
    const fn others(rank: u32) -> [Self; 8] {
        [
            Self::Refused,
            Self::Barrier,
            Self::Subgroup,
            Self::Send { to: rank },
            Self::Receive { from: rank },
            Self::AllToAllCounts,
            Self::SumOfSquares,
            Self::Round,
        ]
    }

    /// Every kind, in the order of their [numbers](Self::number).
    fn all(rank: u32) -> impl Iterator<Item = Self> {
        Self::others(rank)
            .into_iter()
            .chain(Collective::all(rank).map(Self::Collective))
    }

    /// Its number in a call. Searching the two lists apart lets the compiler find that of a known kind.
    #[inline(always)]
    fn number(self) -> u8 {
        let others = Self::others(self.rank());
        let number = match self {
            Self::Collective(ours) => {
                let place = Collective::all(self.rank())
                    .iter()
                    .position(|&other| other == ours);
                place.map(|place| others.len() + place)
            }
            _ => others.iter().position(|&other| other == self),
        };
        number.expect("a listed kind") as u8
    }

    /// The root of a collective, or the peer of a transfer.
    #[inline]
    fn rank(self) -> u32 {
        match self {
            Self::Send { to: rank } | Self::Receive { from: rank } => rank,
            Self::Collective(collective) => collective.root().unwrap_or(0),
            _ => 0,
        }
    }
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
    /// The number of leaves, if a rank may have several; or the tag of a transfer.
    pub leaves_or_tag: u32,
    /// A hash of the lists that the call takes, or zero if it takes none.
    pub lists: u64,
}

impl Description {
    #[inline]
    pub fn new(kind: Kind, element: ElementType, elements: u64) -> Self {
        Self {
            kind,
            element,
            how: Reduce::default(),
            elements,
            leaves_or_tag: 0,
            lists: 0,
        }
    }

    #[inline(always)]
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
            self.kind.number(),
            class,
            part as u8,
            self.how.op as u8,
            self.how.order as u8,
            is_wide.into(),
            0,
            route as u8,
        ];
        let numbers = u64::from(self.kind.rank()) | u64::from(self.leaves_or_tag) << 32;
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
            kind: Kind::all(numbers as u32).nth(kind.into())?,
            element: *classes.get(usize::from(class))?,
            how,
            elements,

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
        let (elements, element) = (self.elements, self.element);
        let lists = self.lists;
        let name = match self.kind {
            Kind::Refused => return f.write_str("nothing valid"),
            Kind::Barrier => return f.write_str("a barrier"),
            Kind::Subgroup => {
                return write!(
                    f,
                    "a subgroup of {elements} ranks whose list hashes to {lists:016x}"
                );
            }
            Kind::AllToAllCounts => {
                return write!(f, "all-to-all with unequal counts of {element}");
            }
            Kind::Send { .. } | Kind::Receive { .. } => "a transfer",
            Kind::SumOfSquares => "the sum of squares",
            Kind::Round => "a round-robin reduction",
            Kind::Collective(Collective::AllToAllV) => "all-to-all with unequal counts",
            Kind::Collective(collective) => collective.name(),
        };
        write!(f, "{name} of {elements} {element}")?;
        match self.kind {
            Kind::Receive { from: ANY_RANK } => f.write_str(" from any rank")?,
            Kind::Receive { from } => write!(f, " from rank {from}")?,
            Kind::Send { to } => write!(f, " to rank {to}")?,
            Kind::Collective(collective) => collective.write_root(f)?,
            _ => {}
        }
        match self.kind {
            Kind::Round => self.write_reduction(f)?,
            Kind::Collective(collective) if collective.reduces() => self.write_reduction(f)?,
            Kind::Send { .. } | Kind::Receive { .. } if self.leaves_or_tag > 0 => {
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
    pub(crate) const REFUSED: Self = Self([0; 4]);
    pub(crate) const BARRIER: Self = Self([1, 0, 0, 0]);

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

/// A call and the rank that made it: one side of a mismatch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RankCall {
    pub call: Call,
    pub rank: u32,
}

impl RankCall {
    pub fn new(rank: u32, call: Call) -> Self {
        Self { call, rank }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_comes_back_from_its_call_and_no_other_is_a_refusal_or_a_barrier() {
        for kind in Kind::all(7) {
            let call = Description::new(kind, DType::F64.into(), 0).encode(Route::Staged);
            assert!(Description::decode(call).unwrap().kind == kind);
            assert_eq!(call == Call::REFUSED, kind == Kind::Refused);
            assert_eq!(call == Call::BARRIER, kind == Kind::Barrier);
        }
    }
}
