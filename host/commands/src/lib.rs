#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]

#[macro_use]
mod error;

mod caller;
mod checkpoints;
mod collectives;
mod groups;
mod planning;
mod report;
mod request;
mod serving;

pub use caller::{Caller, Collector, Remark, Severity};
pub use checkpoints::diff::{DiffReport, DiffRequest, diff};
pub use checkpoints::inspect::{InspectReport, InspectRequest, Inspected, inspect};
pub use checkpoints::layout::ShardOptions;
pub use checkpoints::reshard::{CutKind, ReshardReport, ReshardRequest, reshard};
pub use checkpoints::source::{SeenAs, SourceOptions};
pub use checkpoints::target::{Float, OptimizerKind, Target, TargetOptions, TransformerImpl};
pub use collectives::bench::{BenchReport, BenchRequest, BufferKind, Timing, bench};
pub use collectives::group::{GroupOptions, PlacedGroup};
pub use collectives::launcher::{Launcher, RankOptions, Threads};
pub use collectives::listing::{Listed, ScheduleReport, Steps};
pub use collectives::options::{
    Accumulate, CollectiveKind, ReduceOptions, ShapeOptions, describe_shape,
};
pub use collectives::schedule::{ScheduleRequest, Transport, schedule};
pub use collectives::sum::{SumReport, SumRequest, sum};
pub use collectives::trace::describe_action;
pub use error::Error;
pub use groups::{AnyMeshes, GroupsReport, GroupsRequest, groups};
pub use planning::calibrate::{CalibrateReport, CalibrateRequest, calibrate};
pub use planning::clusters::{ClustersReport, PresetFigure, PresetReport, clusters};
pub use planning::estimate::{EstimateReport, EstimateRequest, estimate};
pub use planning::figures::Figures;
pub use planning::plan::{PlanReport, PlanRequest, plan};
pub use planning::runs::RunReport;
pub use planning::setup::{JobOptions, Leaves, ProfileOptions, Setup, write_output};
pub use report::Streamed;
pub use request::{Input, from_keywords, path_keyword};
pub use serving::calibrate::{ServingCalibrateReport, ServingCalibrateRequest, serving_calibrate};
pub use serving::estimate::{
    ServingEstimateReport, ServingEstimateRequest, ServingRunReport, serving_estimate,
};
pub use serving::figures::{MemoryFigures, ServingFigures};
pub use serving::plan::{ServingPlanReport, ServingPlanRequest, serving_plan};
pub use serving::setup::{ServingOptions, ServingSetup};
