//! Whether two ranks saved the same value.

use super::Value;
use crate::error::Result;
use crate::state_dict::Sources;
use crate::view::{CONSTANT, View};

/// Opening a checkpoint must stay quick, so larger tensors are not read.
const MAX_COMPARED_BYTES: u64 = 4 << 20;

impl Value {
    /// Whether it is known to equal `other`, bit for bit. Tensors that are large or scattered are not.
    ///
    /// # Errors
    /// If a read fails.
    pub fn is_same(&self, other: &Self, sources: &Sources) -> Result<bool> {
        let (ours, theirs) = match (self, other) {
            (Self::Node(ours), Self::Node(theirs)) => (ours, theirs),
            (Self::Tensor(_), Self::Tensor(_)) => {
                return match self.view().zip(other.view()) {
                    Some((ours, theirs)) => has_same_bytes(ours, theirs, sources),
                    None => Ok(false),
                };
            }
            _ => return Ok(self.is_same_scalar(other)),
        };
        let outline = |node: &super::Node| (node.form, node.items.len(), node.pairs.len());
        if outline(ours) != outline(theirs) {
            return Ok(false);
        }
        for (ours, theirs) in ours.children().zip(theirs.children()) {
            if !ours.is_same(theirs, sources)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn is_same_scalar(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Bool(ours), Self::Bool(theirs)) => ours == theirs,
            (Self::Int(ours), Self::Int(theirs)) => ours == theirs,
            (Self::Float(ours), Self::Float(theirs)) => ours.to_bits() == theirs.to_bits(),
            (Self::Text(ours), Self::Text(theirs)) => ours == theirs,
            (Self::LongInt(ours), Self::LongInt(theirs))
            | (Self::Bytes(ours), Self::Bytes(theirs)) => ours == theirs,
            _ => false,
        }
    }
}

impl super::Node {
    fn children(&self) -> impl Iterator<Item = &Value> {
        let pairs = self.pairs.iter().flat_map(|(key, value)| [key, value]);
        let own = [&self.callee, &self.arguments, &self.state];
        own.into_iter().chain(&self.items).chain(pairs)
    }
}

fn has_same_bytes(ours: &View, theirs: &View, sources: &Sources) -> Result<bool> {
    if ours == theirs {
        return Ok(true);
    }
    let ([first], [second]) = (&ours.pieces[..], &theirs.pieces[..]) else {
        return Ok(false);
    };
    let bits = ours.shape.elements();
    let len = bits.saturating_mul(first.stored.size().bits().into()) / 8;
    let is_comparable = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        && (first.stored, first.sign) == (second.stored, second.sign)
        && len <= MAX_COMPARED_BYTES
        && [first, second].iter().all(|piece| {
            piece.file != CONSTANT && piece.is_contiguous() && *piece.size() == *ours.shape
        });
    if !is_comparable {
        return Ok(false);
    }
    let read = |file, offset| {
        let mut bytes = vec![0; len as usize];
        sources.reader(file)?(&mut bytes, offset).map(|()| bytes)
    };
    Ok(read(first.file, first.offset)? == read(second.file, second.offset)?)
}
