//! The algorithms, each described once. A schedule and its lowering are two readings of an [`Algorithm`].
//!
//! # The direct exchange, on two servers of two
//!
//! Ranks 0 and 1 are on one server and ranks 2 and 3 on the other. Their inputs are `a`, `b`, `c` and
//! `d`, and all must get `(a+b)+(c+d)`. Rank `i` owns quarter `i` of the buffer, its *chunk*; `a2` is
//! chunk 2 of `a`. The first server does this, and the second mirrors it:
//!
//! | Stage | Rank 0 | Rank 1 |
//! |---|---|---|
//! | 0 | gets `b2`, and adds `a2+b2` | gets `a3`, and adds `a3+b3` |
//! | 1 | swaps that with rank 2 for `c0+d0`; gets `b0`, and adds `a0+b0` | the same with rank 3, for chunk 1 |
//! | 2 | adds `(a0+b0)+(c0+d0)`, which finishes chunk 0 | finishes chunk 1 |
//! | 3 | fetches chunk 2 from rank 2; shares chunk 0 with rank 1 | fetches chunk 3; shares chunk 1 |
//! | 4 | shares chunk 2 | shares chunk 3 |
//!
//! # In general
//!
//! A *pass* handles one *piece* of every chunk. A *block* is the chunks of one other server (or, if
//! that has more devices than ours, as many of them as we have devices); a server's own block comes
//! last. For each block, a server spreads its inputs so that one device has all of one chunk, reduces
//! them to its maximal subtrees, and sends those to the chunk's owner, which adds up the total.
//! Gathering runs the same routes backwards, and a reduce gathers along those that lead to its root.
//!
//! That takes a stage for each server. `halving` keeps the steps within a server, and goes between
//! servers in a logarithmic number of rounds. `owners` makes a reduce-scatter and an all-gather of those rounds.
//! `broadcast` and `pairwise` have routes of their own.
//!
//! # Layers
//!
//! Each module uses only those above it in this table.
//!
//! | Modules | Answer |
//! |---|---|
//! | `work`, `pairing` | what a stage can be; which servers pair up in a round |
//! | `parameters` | which pieces and blocks a job has |
//! | `slots`, `operands` | where a piece lies |
//! | `broadcast`, `pairwise`, `halving`, `owners` | what those algorithms move and add |
//! | `stages`, `routes`, `sums` | what any stage does, moves and adds |
//! | `sizes`, `choice` | how long the pieces are, and which form is best |

mod broadcast;
mod choice;
mod halving;
mod operands;
mod owners;
mod pairing;
mod pairwise;
mod parameters;
mod routes;
mod sizes;
mod slots;
mod stages;
mod sums;
mod work;

pub(crate) use parameters::{Algorithm, Medium};
pub(crate) use sums::Sum;
pub use work::Publish;
pub(crate) use work::{Route, Stage, Term, Work};
