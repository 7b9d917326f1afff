//! The options that the three commands share.

use shardwright_config_io::options;
#[cfg(feature = "clap")]
use shardwright_config_io::{input::parse_count, keys::flags::one_of};
use shardwright_det_pipeline::{DType, Op, Order, Reduction, Shape};
use shardwright_det_runtime::Reduce;

use crate::Error;
use crate::request::excludes;

/// A collective that `schedule` and `bench` offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "each is the collective of its name")]
pub enum CollectiveKind {
    AllReduce,
    ReduceScatter,
    Reduce,
    AllGather,
    Broadcast,
    AllToAll,
    Gather,
    Scatter,
}

options! {
    /// Where the ranks of a collective are.
    pub struct ShapeOptions {
        /// How many servers
        #[arg(long, value_name = "S", value_parser = parse_count)]
        pub servers: Option<u32>,
        /// Ranks in each server; a list such as 3,5 makes servers of unequal size
        #[arg(long, value_name = "D", value_parser = parse_count, value_delimiter = ',')]
        pub per_server: Vec<u32>,
        /// This many ranks on one server
        #[arg(long, value_name = "N", value_parser = parse_count)]
        pub ranks: Option<u32>,
    }
}

impl ShapeOptions {
    /// The shape. For servers of unequal size it borrows their ends, which it puts in `ends`.
    ///
    /// # Errors
    /// If the options are missing or disagree, or a server has no rank.
    pub fn shape<'a>(&self, ends: &'a mut Vec<u64>) -> Result<Shape<'a>, Error> {
        let by_server = [
            ("--servers", self.servers.is_some()),
            ("--per-server", !self.per_server.is_empty()),
        ];
        excludes(("--ranks", self.ranks.is_some()), &by_server)?;
        Ok(match (self.ranks, self.per_server.as_slice()) {
            (Some(ranks), _) => Shape::new(1, ranks)?,
            (None, []) => return Err(Error::Missing("--servers S --per-server D, or --ranks N,")),
            (None, &[devices]) => Shape::new(self.servers.unwrap_or(1), devices)?,
            (None, sizes) => {
                if let Some(servers) = self.servers {
                    ensure!(
                        servers as usize == sizes.len(),
                        "--servers is {servers}, and --per-server lists {}",
                        sizes.len()
                    );
                }
                *ends = running_totals(sizes.iter().map(|&size| size.into()));
                Shape::from_ends(ends)?
            }
        })
    }

    /// Whether any of the options was given.
    pub fn is_given(&self) -> bool {
        *self != Self::default()
    }
}

/// The type in which the partial sums of 16-bit numbers are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "it is the type of its name")]
pub enum Accumulate {
    F32,
}

options! {
    /// How leaves are reduced.
    pub struct ReduceOptions {
        /// The bracketing of the sum
        #[arg(long, default_value_t, value_parser = one_of(Order::ALL, Order::name))]
        pub order: Order,
        /// How leaves are combined
        #[arg(long, default_value_t, value_parser = one_of(Op::ALL, Op::name))]
        pub op: Op,
        /// Keep the partial sums of f16 and bf16 in this type, and round once
        #[arg(long, value_name = "TYPE")]
        pub accumulate: Option<Accumulate>,
    }
}

impl ReduceOptions {
    fn widens(&self, dtype: DType) -> bool {
        self.accumulate.is_some() && matches!(dtype, DType::F16 | DType::Bf16)
    }

    pub(crate) fn reduction(&self, dtype: DType) -> Result<Reduction, Error> {
        let reduction = Reduction::new(dtype, self.op)?;
        Ok(if self.widens(dtype) {
            reduction.accumulate_in_f32()?
        } else {
            reduction
        })
    }

    pub(crate) fn how(&self, dtype: DType) -> Reduce {
        let how = Reduce::new(self.op).with_order(self.order);
        if self.widens(dtype) {
            how.accumulate_in_f32()
        } else {
            how
        }
    }
}

/// Totals that overflow stay at the greatest number, which every job refuses.
pub(crate) fn running_totals(counts: impl Iterator<Item = u64>) -> Vec<u64> {
    let add = |end: &mut u64, count| {
        *end = end.saturating_add(count);
        Some(*end)
    };
    counts.scan(0, add).collect()
}

/// A shape in words, such as `2 servers x 3`.
pub fn describe_shape(shape: &Shape<'_>) -> String {
    let (servers, ranks) = (shape.servers(), shape.ranks());
    let devices = shape.ranks_of(0).len();
    if servers == 1 {
        format!("{ranks} rank{}", if ranks == 1 { "" } else { "s" })
    } else if (0..servers.min(1 << 16)).all(|server| shape.ranks_of(server).len() == devices) {
        format!("{servers} servers x {devices}")
    } else {
        format!("{ranks} ranks on {servers} servers")
    }
}
