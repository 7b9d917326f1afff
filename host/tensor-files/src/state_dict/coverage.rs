//! Whether boxes tile a tensor: a sweep along each dimension in turn.

use std::ops::Range;

use shardwright_reshard_math::Region;

pub(super) enum Flaw {
    /// In words, such as `rows [2,4), columns [0,3)`.
    Hole(String),
    /// Two boxes, by their place in the list.
    Overlap(usize, usize),
}

/// The boxes are not empty and lie within `shape`.
pub(super) fn flaw(shape: &[u64], boxes: &[Region]) -> Option<Flaw> {
    if shape.contains(&0) {
        return None;
    }
    sweep(shape, boxes, (0..boxes.len()).collect(), &mut Vec::new())
}

/// `present` are the boxes that cover `slab` in the dimensions swept so far.
fn sweep(
    shape: &[u64],
    boxes: &[Region],
    mut present: Vec<usize>,
    slab: &mut Vec<Range<u64>>,
) -> Option<Flaw> {
    let dim = slab.len();
    match present[..] {
        [] => return Some(Flaw::Hole(describe(slab))),
        [a, b, ..] if dim == shape.len() => return Some(Flaw::Overlap(a, b)),
        [only] if boxes[only].size()[dim..] == shape[dim..] => return None,
        _ => {}
    }
    let start = |&index: &usize| boxes[index].start()[dim];
    let end = |index: &usize| start(index) + boxes[*index].size()[dim];
    present.sort_by_key(start);
    let mut waiting = present.into_iter().peekable();
    let mut active = Vec::new();
    let mut at = 0;
    while at < shape[dim] {
        active.retain(|index| end(index) > at);
        while let Some(index) = waiting.next_if(|index| start(index) == at) {
            active.push(index);
        }
        let edges = active.iter().map(end).chain(waiting.peek().map(start));
        let next = edges.min().unwrap_or(shape[dim]);
        slab.push(at..next);
        if let Some(flaw) = sweep(shape, boxes, active.clone(), slab) {
            return Some(flaw);
        }
        slab.pop();
        at = next;
    }
    None
}

fn describe(slab: &[Range<u64>]) -> String {
    if slab.is_empty() {
        return "any".into();
    }
    let words = |(dim, &Range { start, end })| match dim {
        0 => format!("rows [{start},{end})"),
        1 => format!("columns [{start},{end})"),
        _ => format!("[{start},{end}) in dimension {dim}"),
    };
    Vec::from_iter(slab.iter().enumerate().map(words)).join(", ")
}
