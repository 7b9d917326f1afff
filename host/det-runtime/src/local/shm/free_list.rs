//! Ranges of a segment that are free to be used again.

use std::ops::Range;

/// In ascending order, with neighbours merged.
#[derive(Default)]
pub struct FreeList(Vec<Range<u64>>);

impl FreeList {
    /// The start of the first free `len` bytes.
    pub fn take(&mut self, len: u64) -> Option<u64> {
        let range = self
            .0
            .iter_mut()
            .find(|range| range.end - range.start >= len)?;
        let start = range.start;
        range.start += len;
        self.0.retain(|range| !range.is_empty());
        Some(start)
    }

    pub fn insert(&mut self, range: Range<u64>) {
        let place = self.0.partition_point(|other| other.start < range.start);
        self.0.insert(place, range);
        self.0.dedup_by(|next, previous| {
            let touches = previous.end == next.start;
            if touches {
                previous.end = next.end;
            }
            touches
        });
    }
}

#[cfg(test)]
mod tests {
    use super::FreeList;

    #[test]
    fn neighbouring_ranges_serve_one_larger_request() {
        let mut list = FreeList::default();
        [4..6, 0..2, 9..10]
            .into_iter()
            .for_each(|range| list.insert(range));
        assert_eq!(list.take(3), None);
        list.insert(2..4);
        assert_eq!(
            [5, 1, 1, 1].map(|len| list.take(len)),
            [Some(0), Some(5), Some(9), None]
        );
    }
}
