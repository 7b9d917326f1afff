//! Primes and divisors, without allocation.
//!
//! ```
//! use core::num::NonZeroU32;
//! use shardwright_topology::factor;
//!
//! let n = NonZeroU32::new(24).unwrap();
//! assert!(factor::primes(n).eq([2, 2, 2, 3]));
//! assert!(factor::divisors(n, 3..=8).rev().eq([8, 6, 4, 3]));
//! ```

use core::num::NonZeroU32;
use core::ops::RangeBounds;

/// The prime factors of `n`, ascending, with repeats. Their product is `n`.
pub fn primes(n: NonZeroU32) -> impl Iterator<Item = u32> + Clone {
    let mut rest = n.get();
    let mut candidate = 2;
    core::iter::from_fn(move || {
        if rest == 1 {
            return None;
        }
        while !rest.is_multiple_of(candidate) {
            candidate = if candidate > rest / candidate {
                rest
            } else {
                candidate + 1
            };
        }
        rest /= candidate;
        Some(candidate)
    })
}

/// The prime factors of `n`, ascending, each once.
pub fn distinct_primes(n: NonZeroU32) -> impl Iterator<Item = u32> + Clone {
    let mut last = 1;
    primes(n).filter(move |&prime| core::mem::replace(&mut last, prime) != prime)
}

/// The largest power of two that divides `n`.
pub fn power_of_two(n: NonZeroU32) -> u32 {
    1 << n.trailing_zeros()
}

/// The divisors of `n` in `range`, ascending; `rev` gives them descending. It takes O(√n) steps.
pub fn divisors(
    n: NonZeroU32,
    range: impl RangeBounds<u32> + Clone,
) -> impl DoubleEndedIterator<Item = u32> + Clone {
    let n = n.get();
    let small = (1..n.isqrt() + 1).filter(move |&d| n.is_multiple_of(d));
    let large = small
        .clone()
        .rev()
        .filter(move |&d| d != n / d)
        .map(move |d| n / d);
    small.chain(large).filter(move |d| range.contains(d))
}

/// The greatest common divisor, which for 0 and `n` is `n`.
#[inline]
pub fn gcd(mut a: u32, mut b: u32) -> u32 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
