//! Regularly spaced sets of ranks.

use crate::axis::MAX_AXES;
use crate::{MeshError, Rank};

/// One digit of a mixed-radix numbering: `size` positions, `stride` ranks apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(deny_unknown_fields))]
pub(crate) struct Digit {
    pub size: u32,
    pub stride: u32,
}

/// Ranks `first + Σ index·stride`. Digits go fastest first, and each stride is a multiple of the
/// span before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Lattice {
    pub first: u32,
    digits: [Digit; MAX_AXES],
    len: u8,
}

impl Lattice {
    pub fn point(first: u32) -> Self {
        Self {
            first,
            digits: [Digit::default(); MAX_AXES],
            len: 0,
        }
    }

    pub fn digits(&self) -> &[Digit] {
        &self.digits[..usize::from(self.len)]
    }

    /// Appends a digit that is known to nest and to fit.
    pub fn push(&mut self, digit: Digit) {
        self.digits[usize::from(self.len)] = digit;
        self.len += 1;
    }

    /// Appends a digit from outside.
    pub fn try_push(&mut self, digit: Digit) -> Result<(), MeshError> {
        let Digit { size, stride } = digit;
        let given = self.digits().len() + 1;
        if given > MAX_AXES {
            return Err(MeshError::TooManyAxes { given });
        }
        let slowest = self.digits().last();
        let span = slowest.map_or(1, |last| last.size * last.stride);
        if stride == 0 || size == 0 || !stride.is_multiple_of(span) {
            return Err(MeshError::BadStride { stride });
        }
        let span = size.checked_mul(stride);
        let last = span.and_then(|span| self.last().checked_add(span - stride));
        last.ok_or(MeshError::TooManyRanks)?;
        self.push(digit);
        Ok(())
    }

    pub fn size(&self) -> u32 {
        self.digits().iter().map(|digit| digit.size).product()
    }

    pub fn last(&self) -> u32 {
        let reach = |digit: &Digit| (digit.size - 1) * digit.stride;
        self.first + self.digits().iter().map(reach).sum::<u32>()
    }

    pub fn at(&self, mut position: u32) -> Rank {
        let mut rank = self.first;
        for digit in self.digits() {
            rank += position % digit.size * digit.stride;
            position /= digit.size;
        }
        Rank(rank)
    }

    /// Each digit's value for a member.
    pub fn indices(&self, rank: Rank) -> Option<[u32; MAX_AXES]> {
        let mut rest = rank.0.checked_sub(self.first)?;
        let mut indices = [0; MAX_AXES];
        for (index, digit) in indices.iter_mut().zip(self.digits()).rev() {
            *index = rest / digit.stride;
            rest %= digit.stride;
            if *index >= digit.size {
                return None;
            }
        }
        (rest == 0).then_some(indices)
    }
}

/// The ranks along some axes of a [`Mesh`](crate::Mesh), in ascending order.
///
/// It is a small `Copy` value whatever its size. Two groups are equal when they hold the same
/// ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group(pub(crate) Lattice);

impl Group {
    /// Drops digits of size 1 and joins those that touch, which makes equal sets equal values.
    pub(crate) fn of(lattice: &Lattice) -> Self {
        let mut joined = Lattice::point(lattice.first);
        for &digit in lattice.digits().iter().filter(|digit| digit.size > 1) {
            match joined.digits[..usize::from(joined.len)].last_mut() {
                Some(last) if last.size * last.stride == digit.stride => last.size *= digit.size,
                _ => joined.push(digit),
            }
        }
        Self(joined)
    }

    /// How many ranks it holds: at least 1.
    pub fn size(&self) -> u32 {
        self.0.size()
    }

    /// The lowest rank.
    pub fn first(&self) -> Rank {
        Rank(self.0.first)
    }

    /// The highest rank.
    pub fn last(&self) -> Rank {
        Rank(self.0.last())
    }

    /// The distance between neighbours, if it is the same throughout. A lone rank gives 1.
    pub fn stride(&self) -> Option<u32> {
        match self.0.digits() {
            [] => Some(1),
            [only] => Some(only.stride),
            _ => None,
        }
    }

    /// The rank at a position.
    pub fn get(&self, position: u32) -> Option<Rank> {
        (position < self.size()).then(|| self.0.at(position))
    }

    /// The position of a rank, if it is a member.
    pub fn position(&self, rank: Rank) -> Option<u32> {
        let indices = self.0.indices(rank)?;
        let digits = self.0.digits().iter().zip(indices).rev();
        Some(digits.fold(0, |position, (digit, index)| position * digit.size + index))
    }

    /// Whether the rank is a member.
    pub fn contains(&self, rank: Rank) -> bool {
        self.0.indices(rank).is_some()
    }

    /// The members, ascending.
    pub fn ranks(self) -> impl ExactSizeIterator<Item = Rank> + DoubleEndedIterator + Clone {
        (0..self.size()).map(move |position| self.0.at(position))
    }
}
