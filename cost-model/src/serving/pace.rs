//! What clients see, and what bounds it.

use shardwright_topology::Seconds;

use super::DecodeTime;

named_enum! {
    /// What keeps a deployment from serving more.
    #[non_exhaustive]
    Bound {
        /// No more requests are offered.
        Concurrency = "concurrency",
        /// They arrive no faster.
        RequestRate = "request_rate",
        /// The cache holds no more.
        Cache = "cache",
        /// The engine's limit on running requests.
        Sequences = "max_num_seqs",
        /// Prompts are read no faster.
        Prefill = "prefill",
        /// In a search, the limit on the time per token.
        Tpot = "max_tpot_ms",
        /// In a search, the limit on the time to the first token.
        Ttft = "max_ttft_ms",
    }
}

impl Bound {
    /// A few words that follow "it is bounded by".
    pub fn description(self) -> &'static str {
        match self {
            Self::Concurrency => "the requests that are offered",
            Self::RequestRate => "the rate at which requests arrive",
            Self::Cache => "the size of the cache",
            Self::Sequences => "the engine's limit on running requests",
            Self::Prefill => "the speed of reading prompts",
            Self::Tpot => "the limit on the time per token",
            Self::Ttft => "the limit on the time to the first token",
        }
    }
}

/// What clients see.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Pace {
    /// The mean time for each output token after the first.
    pub tpot: Seconds,
    /// The mean time to the first token that a benchmark would report, queueing included.
    pub ttft: Seconds,
    /// The same without the benchmark's opening rush.
    pub steady_ttft: Seconds,
    /// Output tokens a second, over all devices.
    pub tokens_per_second: f64,
    /// The requests that the decode workers run at once.
    pub running: f64,
    /// Why there are no more.
    pub bound: Bound,
    /// A decode step with those requests.
    pub step: DecodeTime,
}
