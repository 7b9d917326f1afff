//! Consecutive runs of items, one for each part.

use core::ops::Range;

use crate::Error;

/// Items `0..total` in consecutive runs: the elements or the leaves of each rank.
///
/// ```
/// use shardwright_det_pipeline::Partition;
///
/// assert_eq!(Partition::even(7, 3)?.range(1), 3..5);
/// assert_eq!(Partition::rows(7, 10, 3)?.range(1), 30..60);
/// assert_eq!(Partition::from_ends(&[4, 4, 7])?.range(2), 4..7);
/// # Ok::<(), shardwright_det_pipeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Partition<'a> {
    runs: Runs<'a>,
    parts: u32,
    total: u64,
    smallest: u64,
    largest: u64,
}

#[derive(Clone, Copy, Debug)]
enum Runs<'a> {
    /// The longer ones first, by one item.
    Even,
    /// All of the largest size, until the items run out.
    Full,
    Ends(&'a [u64]),
}

impl<'a> Partition<'a> {
    /// Runs that differ by at most one item, the longer ones first.
    ///
    /// # Errors
    /// `parts` is zero.
    pub const fn even(total: u64, parts: u32) -> Result<Self, Error> {
        if parts == 0 {
            return Err(Error::BadPartCount { parts: 0 });
        }
        Ok(Self {
            runs: Runs::Even,
            parts,
            total,
            smallest: total / parts as u64,
            largest: total.div_ceil(parts as u64),
        })
    }

    /// One run of all the items.
    pub const fn whole(total: u64) -> Self {
        Self::equal(1, total)
    }

    /// The elements of a matrix whose `rows` are cut by PyTorch's rule, as FSDP does: each part
    /// takes ⌈rows / parts⌉ rows until none is left.
    ///
    /// # Errors
    /// `parts` is zero, or the number of elements overflows.
    pub const fn rows(rows: u64, row_len: u64, parts: u32) -> Result<Self, Error> {
        if parts == 0 {
            return Err(Error::BadPartCount { parts: 0 });
        }
        let Some(total) = rows.checked_mul(row_len) else {
            return Err(Error::TooManyItems { rows, row_len });
        };
        let largest = rows.div_ceil(parts as u64) * row_len;
        let smallest = total.saturating_sub(largest.saturating_mul(parts as u64 - 1));
        Ok(Self {
            runs: Runs::Full,
            parts,
            total,
            smallest,
            largest,
        })
    }

    /// Runs of any length, zero included. Part `i` ends at `ends[i]`, so these are the running
    /// totals of the counts; that form answers every query without a table of our own.
    ///
    /// # Errors
    /// `ends` is empty or decreases.
    pub fn from_ends(ends: &'a [u64]) -> Result<Self, Error> {
        let parts = u32::try_from(ends.len()).ok().filter(|&parts| parts > 0);
        let parts = parts.ok_or(Error::BadPartCount {
            parts: ends.len() as u64,
        })?;
        let mut start = 0;
        let (mut smallest, mut largest) = (u64::MAX, 0);
        for (part, &end) in (0..parts).zip(ends) {
            let len = end
                .checked_sub(start)
                .ok_or(Error::EndsDecrease { part, start, end })?;
            start = end;
            smallest = smallest.min(len);
            largest = largest.max(len);
        }
        Ok(Self {
            runs: Runs::Ends(ends),
            parts,
            total: start,
            smallest,
            largest,
        })
    }

    /// `parts` runs of `each` items; the caller knows that `parts` is not zero.
    pub(crate) const fn equal(parts: u32, each: u64) -> Self {
        Self {
            runs: Runs::Even,
            parts,
            total: parts as u64 * each,
            smallest: each,
            largest: each,
        }
    }

    /// The number of runs.
    pub const fn parts(&self) -> u32 {
        self.parts
    }

    /// The number of items.
    pub const fn total(&self) -> u64 {
        self.total
    }

    /// The items of `part`; empty past the last part.
    #[inline]
    pub fn range(&self, part: u32) -> Range<u64> {
        self.start(part)..self.start(part.saturating_add(1))
    }

    /// Where each run ends, as [`from_ends`](Self::from_ends) takes it.
    pub fn ends(self) -> impl Iterator<Item = u64> + Clone + use<'a> {
        (1..=self.parts).map(move |next| self.start(next))
    }

    /// The number of items in `part`.
    #[inline]
    pub fn count(&self, part: u32) -> u64 {
        let range = self.range(part);
        range.end - range.start
    }

    #[inline]
    pub(crate) fn start(&self, part: u32) -> u64 {
        match self.runs {
            _ if part >= self.parts => self.total,
            Runs::Even => {
                u64::from(part) * self.smallest + u64::from(part).min(self.longer_parts())
            }
            Runs::Full => self.largest.saturating_mul(part.into()).min(self.total),
            Runs::Ends(ends) => part
                .checked_sub(1)
                .map_or(0, |before| ends[before as usize]),
        }
    }

    /// The part that holds `item`, which is below the total.
    #[inline]
    pub(crate) fn owner(&self, item: u64) -> u32 {
        match self.runs {
            Runs::Even if item >= self.longer_parts() * self.largest => {
                ((item - self.longer_parts()) / self.smallest) as u32
            }
            Runs::Even | Runs::Full => (item / self.largest) as u32,
            Runs::Ends(ends) => ends.partition_point(|&end| end <= item) as u32,
        }
    }

    fn longer_parts(&self) -> u64 {
        self.total - self.smallest * u64::from(self.parts)
    }

    pub(crate) const fn is_listed(&self) -> bool {
        matches!(self.runs, Runs::Ends(_))
    }

    pub(crate) const fn smallest(&self) -> u64 {
        self.smallest
    }

    pub(crate) const fn largest(&self) -> u64 {
        self.largest
    }

    pub(crate) const fn is_equal(&self) -> bool {
        self.smallest == self.largest
    }
}
