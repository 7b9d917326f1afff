//! Copying between two arrays that each have their own strides.

use shardwright_reshard_math::{MAX_DIMS, Run};

/// One dimension of a copy, with its strides in elements.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Wheel {
    pub len: u64,
    pub source: u64,
    pub target: u64,
}

impl Wheel {
    pub fn new(len: u64, source: u64, target: u64) -> Self {
        Self {
            len,
            source,
            target,
        }
    }
}

/// The runs of bytes that make up a copy, with the last wheel turning fastest.
#[derive(Clone, Default)]
pub(super) struct Walk {
    /// Those outside a run, with strides in bytes.
    wheels: [Wheel; MAX_DIMS],
    turned: [u64; MAX_DIMS],
    count: usize,
    next: Option<Run>,
}

impl Walk {
    /// Starts at these elements of the source and the target. `None` if a run would begin or end
    /// inside a byte.
    pub fn new(bits: u64, source: u64, target: u64, wheels: &[Wheel]) -> Option<Self> {
        let bytes = |elements: u64| {
            let total = u128::from(elements) * u128::from(bits);
            total.is_multiple_of(8).then_some((total / 8) as u64)
        };
        let mut walk = Self::default();
        let mut run = 1;
        for wheel in wheels.iter().rev().filter(|wheel| wheel.len > 1) {
            if walk.count == 0 && wheel.source == run && wheel.target == run {
                run *= wheel.len;
                continue;
            }
            let (source, target) = (bytes(wheel.source)?, bytes(wheel.target)?);
            walk.wheels[walk.count] = Wheel::new(wheel.len, source, target);
            walk.count += 1;
        }
        walk.next = Some(Run {
            source: bytes(source)?,
            target: bytes(target)?,
            len: bytes(run)?,
        });
        Some(walk)
    }
}

impl Iterator for Walk {
    type Item = Run;

    fn next(&mut self) -> Option<Run> {
        let run = self.next.take()?;
        let mut next = run;
        for (turned, wheel) in self.turned.iter_mut().zip(&self.wheels[..self.count]) {
            if *turned + 1 < wheel.len {
                *turned += 1;
                next.source += wheel.source;
                next.target += wheel.target;
                self.next = Some(next);
                break;
            }
            next.source -= *turned * wheel.source;
            next.target -= *turned * wheel.target;
            *turned = 0;
        }
        Some(run)
    }
}

/// Copies elements of `width` bytes within memory, filling the target in its own order.
pub(super) fn scatter(width: usize, source: &[u8], target: &mut [u8], wheels: &mut [Wheel]) {
    wheels.sort_by_key(|wheel| (wheel.len > 1, std::cmp::Reverse(wheel.target)));
    let scalar = Wheel::new(1, 1, 1);
    let (&inner, outer) = wheels.split_last().unwrap_or((&scalar, &[]));
    // The inner wheel has the target's smallest stride, so each run of the others is one element.
    for line in Walk::new(8 * width as u64, 0, 0, outer).expect("whole bytes") {
        let source = &source[line.source as usize..];
        let target = &mut target[line.target as usize..];
        match width {
            1 => copy_line::<1>(source, target, inner),
            2 => copy_line::<2>(source, target, inner),
            4 => copy_line::<4>(source, target, inner),
            _ => copy_line::<8>(source, target, inner),
        }
    }
}

fn copy_line<const WIDTH: usize>(source: &[u8], target: &mut [u8], wheel: Wheel) {
    let source = source.as_chunks::<WIDTH>().0;
    let target = target.as_chunks_mut::<WIDTH>().0;
    let [len, from, to] = [wheel.len, wheel.source, wheel.target].map(|number| number as usize);
    match (from, to) {
        (1, 1) => target[..len].copy_from_slice(&source[..len]),
        (_, 1) => {
            for (at, element) in target[..len].iter_mut().enumerate() {
                *element = source[at * from];
            }
        }
        _ => {
            for at in 0..len {
                target[at * to] = source[at * from];
            }
        }
    }
}
