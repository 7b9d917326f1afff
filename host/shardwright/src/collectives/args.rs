//! The flags that the three commands share.

use anyhow::{bail, ensure};
use clap::builder::TypedValueParser;
use shardwright_config_io::input::parse_count;
use shardwright_det_pipeline::{DType, Op, Order, Shape};

use crate::planning::layout_args::one_of;

pub fn dtype() -> impl TypedValueParser<Value = DType> {
    one_of(DType::ALL, DType::name)
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Collective {
    AllReduce,
    ReduceScatter,
    Reduce,
    AllGather,
    Broadcast,
    AllToAll,
    Gather,
    Scatter,
}

#[derive(clap::Args)]
pub struct ShapeArgs {
    /// How many servers
    #[arg(long, value_name = "S", value_parser = parse_count, requires = "per_server")]
    servers: Option<u32>,
    /// Ranks in each server; a list such as 3,5 makes servers of unequal size
    #[arg(long, value_name = "D", value_parser = parse_count, value_delimiter = ',')]
    per_server: Vec<u32>,
    /// This many ranks on one server
    #[arg(long, value_name = "N", value_parser = parse_count, conflicts_with_all = ["servers", "per_server"])]
    ranks: Option<u32>,
    #[arg(skip)]
    ends: std::sync::OnceLock<Vec<u64>>,
}

impl ShapeArgs {
    pub fn shape(&self) -> anyhow::Result<Shape<'_>> {
        Ok(
            match (self.ranks, self.servers, self.per_server.as_slice()) {
                (Some(ranks), ..) => Shape::new(1, ranks)?,
                (_, _, []) => {
                    bail!("say where the ranks are: --servers S --per-server D, or --ranks N")
                }
                (_, servers, &[devices]) => Shape::new(servers.unwrap_or(1), devices)?,
                (_, servers, sizes) => {
                    if let Some(servers) = servers {
                        ensure!(
                            servers as usize == sizes.len(),
                            "--servers is {servers}, and --per-server lists {}",
                            sizes.len()
                        );
                    }
                    let sizes = sizes.iter().map(|&size| size.into());
                    Shape::from_ends(self.ends.get_or_init(|| running_totals(sizes)))?
                }
            },
        )
    }

    pub fn is_given(&self) -> bool {
        self.ranks.is_some() || !self.per_server.is_empty()
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Accumulate {
    F32,
}

#[derive(clap::Args)]
pub struct ReduceArgs {
    /// The bracketing of the sum
    #[arg(long, default_value = "canonical", value_parser = one_of(Order::ALL, Order::name))]
    pub order: Order,
    /// How leaves are combined
    #[arg(long, default_value = "sum", value_parser = one_of(Op::ALL, Op::name))]
    pub op: Op,
    /// Keep the partial sums of f16 and bf16 in this type, and round once
    #[arg(long, value_name = "TYPE")]
    accumulate: Option<Accumulate>,
}

impl ReduceArgs {
    pub fn widens(&self, dtype: DType) -> bool {
        self.accumulate.is_some() && matches!(dtype, DType::F16 | DType::Bf16)
    }

    pub fn reduction(&self, dtype: DType) -> anyhow::Result<shardwright_det_pipeline::Reduction> {
        let reduction = shardwright_det_pipeline::Reduction::new(dtype, self.op)?;
        Ok(if self.widens(dtype) {
            reduction.accumulate_in_f32()?
        } else {
            reduction
        })
    }

    pub fn how(&self, dtype: DType) -> shardwright_det_runtime::Reduce {
        let how = shardwright_det_runtime::Reduce::new(self.op).with_order(self.order);
        if self.widens(dtype) {
            how.accumulate_in_f32()
        } else {
            how
        }
    }
}

/// Totals that overflow stay at the greatest number, which every job refuses.
pub fn running_totals(counts: impl Iterator<Item = u64>) -> Vec<u64> {
    let add = |end: &mut u64, count| {
        *end = end.saturating_add(count);
        Some(*end)
    };
    counts.scan(0, add).collect()
}

/// As `2 servers x 3`.
pub fn describe(shape: &Shape<'_>) -> String {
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
