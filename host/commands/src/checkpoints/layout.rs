//! The options that say how tensors are cut.

use std::path::PathBuf;

use shardwright_config_io::{SavedLayout, options};
#[cfg(feature = "clap")]
use shardwright_config_io::{input::parse_count, keys::flags::Switch};
use shardwright_reshard_io::{ReshardOptions, Sharding};

use crate::request::{Given, excludes, needs, path_keywords};
use crate::{Error, Input};

const MAX_VOCAB_MULTIPLE: u64 = 1 << 24;

options! {
    /// How tensors are cut among ranks, in files or in memory.
    pub struct ShardOptions {
        /// A layout that `plan --output` saved, in place of the degrees; each of its ranks gets a file
        #[arg(long, value_name = "FILE")]
        pub layout: Option<Input>,
        /// With --layout: leave out the data-parallel replicas, whose files would only be copies
        #[arg(long = "no-replicas", switch = false)]
        pub replicas: Option<bool>,
        /// Tensor-parallel degree: cuts tensors by the split rules
        #[arg(long, value_name = "N")]
        pub tp: Option<u32>,
        /// Pipeline-parallel degree: deals out layers
        #[arg(long, value_name = "N")]
        pub pp: Option<u32>,
        /// Model chunks on each pipeline stage; chunk c goes to stage c mod pp
        #[arg(long, value_name = "N")]
        pub vpp: Option<u32>,
        /// The layers in each of the pp x vpp chunks, in the model's order [default: dealt evenly]
        #[arg(long, value_name = "A,B,...", value_delimiter = ',', value_parser = parse_count)]
        pub stage_layers: Option<Vec<u32>>,
        /// Expert-parallel degree: deals out experts
        #[arg(long, value_name = "N")]
        pub ep: Option<u32>,
        /// Tensor-parallel degree inside a routed expert [default: --tp]
        #[arg(long, value_name = "N")]
        pub etp: Option<u32>,
        /// FSDP degree: cuts the first dimension of any checkpoint
        #[arg(long, value_name = "N")]
        pub fsdp: Option<u32>,
        /// A TOML file of split rules that add to or override the built-in ones; may be repeated
        #[serde(deserialize_with = "path_keywords")]
        #[arg(long, value_name = "FILE")]
        pub rules: Vec<PathBuf>,
        /// Pad the vocabulary to a multiple of this and of --tp [default: 64]; for Megatron, of
        /// this times --tp [default: the source job's, or else 128]
        #[arg(long, value_name = "N")]
        pub vocab_multiple: Option<u64>,
    }
}

impl ShardOptions {
    /// The layout and the split rules, as the library takes them.
    ///
    /// # Errors
    /// If the options contradict each other, or a file cannot be read.
    pub fn read(&self) -> Result<ReshardOptions, Error> {
        Ok(self.read_for_trainer(false)?.0)
    }

    pub(super) fn degrees(&self) -> [Given; 7] {
        [
            ("--tp", self.tp.is_some()),
            ("--pp", self.pp.is_some()),
            ("--vpp", self.vpp.is_some()),
            ("--stage-layers", self.stage_layers.is_some()),
            ("--ep", self.ep.is_some()),
            ("--etp", self.etp.is_some()),
            ("--fsdp", self.fsdp.is_some()),
        ]
    }

    /// A trainer pads the vocabulary even without tensor parallelism. The saved layout comes along, if there is one.
    pub(super) fn read_for_trainer(
        &self,
        is_for_trainer: bool,
    ) -> Result<(ReshardOptions, Option<SavedLayout>), Error> {
        let layout = ("--layout", self.layout.is_some());
        let drops_replicas = self.replicas == Some(false);
        excludes(layout, &self.degrees())?;
        needs(("--no-replicas", drops_replicas), layout)?;
        let pads = is_for_trainer || self.tp.is_some() || self.layout.is_some();
        needs(
            ("--vocab-multiple", self.vocab_multiple.is_some()),
            ("--tp, --layout or --to", pads),
        )?;

        let mut options = ReshardOptions::default();
        options.tp = self.tp;
        options.pp = self.pp;
        options.vpp = self.vpp;
        options.stage_layers.clone_from(&self.stage_layers);
        options.ep = self.ep;
        options.etp = self.etp;
        options.fsdp = self.fsdp;
        options.vocab_multiple = self.vocab_multiple.unwrap_or(options.vocab_multiple);
        ensure!(
            (1..=MAX_VOCAB_MULTIPLE).contains(&options.vocab_multiple),
            "--vocab-multiple must be from 1 to {MAX_VOCAB_MULTIPLE}"
        );
        let saved = self.layout.as_ref().map(Input::layout).transpose()?;
        if let Some(saved) = &saved {
            let mut sharding = Sharding::saved(saved);
            if drops_replicas {
                sharding = sharding.without_replicas()?;
            }
            sharding.vocab_multiple = self.vocab_multiple.unwrap_or(sharding.vocab_multiple);
            options.sharding = Some(sharding);
        }
        for path in &self.rules {
            options.rules.add_file(path)?;
        }
        Ok((options, saved))
    }
}
