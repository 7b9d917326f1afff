//! The ranks of one group.

use core::fmt;

use shardwright_topology::{Group, Rank};

/// The ranks of one group, ascending. Two are equal when they hold the same ranks.
#[derive(Clone, Copy)]
pub struct Members<'a> {
    form: Form<'a>,
    offset: u32,
}

#[derive(Clone, Copy)]
enum Form<'a> {
    Spaced {
        first: u32,
        stride: u32,
        size: u32,
    },
    /// Only for a group that is not evenly spaced.
    Grid(Group),
    Listed(&'a [Rank]),
}

impl<'a> Members<'a> {
    pub(crate) fn spaced(first: Rank, stride: u32, size: u32) -> Self {
        let stride = if size == 1 { 1 } else { stride };
        Self {
            form: Form::Spaced {
                first: first.0,
                stride,
                size,
            },
            offset: 0,
        }
    }

    pub(crate) fn of(group: Group) -> Self {
        match group.stride() {
            Some(stride) => Self::spaced(group.first(), stride, group.size()),
            None => Self {
                form: Form::Grid(group),
                offset: 0,
            },
        }
    }

    pub(crate) fn listed(ranks: &'a [Rank]) -> Self {
        Self {
            form: Form::Listed(ranks),
            offset: 0,
        }
    }

    pub(crate) fn shifted(self, offset: u32) -> Self {
        let offset = self.offset + offset;
        Self { offset, ..self }
    }

    /// Only the first and the last rank.
    pub(crate) fn ends(self) -> Self {
        let stride = self.last().0 - self.first().0;
        Self::spaced(self.first(), stride, self.size().min(2))
    }

    /// How many ranks there are: at least 1.
    pub fn size(&self) -> u32 {
        match self.form {
            Form::Spaced { size, .. } => size,
            Form::Grid(group) => group.size(),
            Form::Listed(ranks) => ranks.len() as u32,
        }
    }

    /// The lowest rank.
    pub fn first(&self) -> Rank {
        self.at(0)
    }

    /// The highest rank.
    pub fn last(&self) -> Rank {
        self.at(self.size() - 1)
    }

    /// The distance between neighbours, if it is the same throughout. A lone rank gives 1.
    pub fn stride(&self) -> Option<u32> {
        match self.form {
            Form::Spaced { stride, .. } => Some(stride),
            Form::Grid(_) => None,
            Form::Listed(ranks) => {
                let mut gaps = ranks.windows(2).map(|pair| pair[1].0 - pair[0].0);
                let stride = gaps.next().unwrap_or(1);
                gaps.all(|gap| gap == stride).then_some(stride)
            }
        }
    }

    /// The rank at a position.
    pub fn get(&self, position: u32) -> Option<Rank> {
        (position < self.size()).then(|| self.at(position))
    }

    /// The position of a rank, if it is a member. That is its rank in the group's communicator.
    pub fn position(&self, rank: Rank) -> Option<u32> {
        let rank = rank.0.checked_sub(self.offset)?;
        match self.form {
            Form::Spaced {
                first,
                stride,
                size,
            } => {
                let distance = rank.checked_sub(first)?;
                (distance % stride == 0 && distance / stride < size).then_some(distance / stride)
            }
            Form::Grid(group) => group.position(Rank(rank)),
            Form::Listed(ranks) => ranks.binary_search(&Rank(rank)).ok().map(|at| at as u32),
        }
    }

    /// The ranks, ascending.
    pub fn ranks(
        self,
    ) -> impl ExactSizeIterator<Item = Rank> + DoubleEndedIterator + Clone + use<'a> {
        (0..self.size()).map(move |position| self.at(position))
    }

    /// The ranks that are at least `floor`.
    pub(crate) fn ranks_from(self, floor: u32) -> impl Iterator<Item = Rank> + use<'a> {
        let mut low = 0;
        let mut high = self.size();
        while low < high {
            let middle = low + (high - low) / 2;
            if self.at(middle).0 < floor {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        (low..self.size()).map(move |position| self.at(position))
    }

    fn at(&self, position: u32) -> Rank {
        let rank = match self.form {
            Form::Spaced { first, stride, .. } => first + position * stride,
            Form::Grid(group) => group.get(position).unwrap_or_default().0,
            Form::Listed(ranks) => ranks[position as usize].0,
        };
        Rank(rank + self.offset)
    }
}

impl PartialEq for Members<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.size() == other.size()
            && self.first() == other.first()
            && match (self.form, other.form) {
                (Form::Spaced { stride: ours, .. }, Form::Spaced { stride: theirs, .. }) => {
                    ours == theirs
                }
                (Form::Grid(ours), Form::Grid(theirs)) if self.offset == other.offset => {
                    ours == theirs
                }
                (Form::Grid(_), Form::Spaced { .. }) | (Form::Spaced { .. }, Form::Grid(_)) => {
                    false
                }
                _ => self.ranks().eq(other.ranks()),
            }
    }
}

impl Eq for Members<'_> {}

impl fmt::Debug for Members<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.ranks().map(|rank| rank.0))
            .finish()
    }
}

/// Shown as `0-7`, `0, 8, … 56` or `0, 1, 4, 5`: never more than a line.
impl fmt::Display for Members<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.size();
        let shown = match self.stride() {
            Some(1) if size > 2 => return write!(f, "{}-{}", self.first(), self.last()),
            Some(_) if size > 4 => 2,
            _ if size > 8 => 6,
            _ => size,
        };
        for (position, rank) in (0..shown).zip(self.ranks()) {
            write!(f, "{}{rank}", if position == 0 { "" } else { ", " })?;
        }
        if shown < size {
            write!(f, ", … {}", self.last())?;
        }
        Ok(())
    }
}
