//! The flags that make a training framework run a layout.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use crate::estimate::split::Split;
use crate::{Estimate, Framework, Job, Layout, Planner, Rejection, Space, Zero};

#[macro_use]
pub(crate) mod flags;
mod job;
mod megatron;
mod mindspeed;
mod torchtitan;

pub use job::{JobOptimizer, TrainerJob};

named_enum! {
    /// A trainer whose command line can be written.
    #[non_exhaustive]
    Trainer {
        /// Megatron-LM, on Megatron-Core.
        Megatron = "megatron",
        /// PyTorch's torchtitan.
        Torchtitan = "torchtitan",
        /// Huawei's MindSpeed-LLM, for Ascend.
        MindSpeed = "mindspeed",
    }
}

impl Trainer {
    /// The release whose flags are written.
    pub fn release(self) -> &'static str {
        match self {
            Self::Megatron => "Megatron-LM (Core 0.21)",
            Self::Torchtitan => "torchtitan 0.4",
            Self::MindSpeed => "MindSpeed-LLM 26.1",
        }
    }

    /// Whose rules and habits it follows.
    pub fn framework(self) -> Framework {
        match self {
            Self::Megatron => Framework::MegatronCore,
            Self::Torchtitan => Framework::Torchtitan,
            Self::MindSpeed => Framework::MindSpeed,
        }
    }

    /// What a job asks for that its framework may have, but this release has no flag for.
    fn lacks_for_job(self, job: &Job) -> Option<&'static str> {
        match self {
            Self::Megatron => job.lora.map(|_| "LoRA"),
            Self::Torchtitan => torchtitan::lacks_for_job(job),
            Self::MindSpeed => job.fused_loss.then_some("a fused loss"),
        }
    }

    /// The same for a layout.
    fn lacks(self, split: &Split) -> Option<&'static str> {
        self.lacks_for_job(split.job()).or_else(|| match self {
            Self::Torchtitan => torchtitan::lacks(split),
            _ if split.loss_chunks() > 1 => Some("a chunked loss"),
            Self::MindSpeed => split.mindspeed_lacks_flag(),
            Self::Megatron => None,
        })
    }
}

/// Why a trainer cannot run a layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// It would not start.
    Rejected(Rejection),
    /// With that trainer's habits it would not fit, or not leave the headroom asked for.
    Memory,
    /// Its release has no flag for this.
    NoFlag(&'static str),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(rejection) => rejection.fmt(f),
            Self::Memory => f.write_str("the first layout would need too much memory there"),
            Self::NoFlag(what) => write!(f, "that release has no flag for {what}"),
        }
    }
}

impl core::error::Error for Obstacle {}

/// How one trainer runs a layout, or else the nearest one that it can. See [`Planner::launch`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The trainer.
    pub trainer: Trainer,
    /// The job under that trainer's rules and habits.
    pub planner: Planner,
    /// Why it cannot run the layout that was asked for.
    pub obstacle: Option<Obstacle>,
    /// The layout that the flags are for, if any suits the trainer. Its memory is that under the
    /// trainer's habits. Its time is priced as the plan's layouts are, so that they compare.
    pub estimate: Option<Estimate>,
    /// Flags with their values, one word each, in groups that read well on one line.
    pub flags: Vec<Vec<String>>,
    /// The environment variables that the flags need, with their values.
    pub environment: Vec<(&'static str, &'static str)>,
    /// For torchtitan, which takes no flags: the lines of a Python function, `planned(config,
    /// build_model_config, flavor)`, that returns one of its configs with this layout.
    pub recipe: Vec<String>,
}

impl Launch {
    /// The flags as the arguments of a process.
    pub fn arguments(&self) -> Vec<String> {
        self.flags.concat()
    }

    /// The environment as commands for a POSIX shell.
    pub fn shell_exports(&self) -> Vec<String> {
        let export = |(name, value): &(&str, &str)| alloc::format!("export {name}={value}");
        self.environment.iter().map(export).collect()
    }

    /// The flags as continued lines for a POSIX shell.
    pub fn shell_lines(&self) -> Vec<String> {
        Self::continued_lines(&self.flags)
    }

    /// The same for any flags of these trainers.
    pub fn continued_lines(flags: &[Vec<String>]) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        for flag in flags {
            // A pipeline's layout, a list and JSON need quotes, and hold no single ones themselves.
            let quoted = |word: &String| match word.contains(['|', '*', '[', '{']) {
                true => alloc::format!("'{word}'"),
                false => word.clone(),
            };
            let words = flag.iter().map(quoted);
            let text = words.collect::<Vec<_>>().join(" ");
            match lines.last_mut() {
                Some(line) if line.len() + text.len() < 100 => {
                    line.push(' ');
                    line.push_str(&text);
                }
                Some(line) => {
                    line.push_str(" \\");
                    lines.push(text);
                }
                None => lines.push(text),
            }
        }
        lines
    }
}

impl Planner {
    /// The flags with which `trainer` runs `layout`.
    ///
    /// If it cannot, [`Launch::obstacle`] says why, and the flags are for a substitute from `space`:
    /// the same pipeline under FSDP, which is all that torchtitan offers, or else that trainer's
    /// best layout.
    ///
    /// ```
    /// use shardwright_cost_model::{Architecture, Job, Model, Planner, Profile, Space, Trainer};
    /// use shardwright_topology::Preset;
    ///
    /// let model = Model::new(Architecture::dense(32, 4096, 32, 11_008, 32_000))?;
    /// let cluster = Preset::named("h100-sxm")?.cluster();
    /// let planner = Planner::new(&model, &cluster, &Job::bf16(8, 4096, 64), &Profile::default())?;
    /// let mut space = Space::default();
    /// space.tp = Some(8);
    /// let launch = planner.launch(Trainer::Megatron, &space.pinned_layout(), &space);
    /// assert_eq!(launch.obstacle, None);
    /// assert_eq!(launch.arguments()[..2], ["--tensor-model-parallel-size", "8"]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn launch(&self, trainer: Trainer, layout: &Layout, space: &Space) -> Launch {
        let planner = self.with_profile(&self.profile().with_framework(trainer.framework()));
        let asked_for = match planner.avoids(layout.zero, space) {
            true => Err(Obstacle::NoFlag("a ZeRO-2 or 3 that is adapted to NPUs")),
            false => self.try_layout(trainer, &planner, self.headroom(space).gib(), layout),
        };
        let is_hopeless = trainer.lacks_for_job(self.job()).is_some();
        let substitute = || self.substitute(trainer, &planner, space, layout);
        let estimate = asked_for.ok().or_else(|| (!is_hopeless).then(substitute)?);
        let split = estimate.and_then(|estimate| Split::new(&planner, &estimate.layout).ok());
        let (flags, environment) = match (&split, trainer) {
            (None, _) | (_, Trainer::Torchtitan) => Default::default(),
            (Some(split), Trainer::Megatron) => (
                megatron::flags(split, &TrainerJob::planned(trainer, split)),
                megatron::environment(split),
            ),
            (Some(split), Trainer::MindSpeed) => (
                mindspeed::flags(split, &TrainerJob::planned(trainer, split)),
                Vec::from_iter(flags::one_queue(split)),
            ),
        };
        let recipe = split.filter(|_| trainer == Trainer::Torchtitan);
        Launch {
            recipe: recipe.as_ref().map(torchtitan::recipe).unwrap_or_default(),
            trainer,
            planner,
            obstacle: asked_for.err(),
            estimate,
            flags,
            environment,
        }
    }

    /// The job that [`launch`](Self::launch)'s flags for `layout` start under Megatron or MindSpeed-LLM, and the
    /// obstacle to it, if that trainer would be given a substitute.
    ///
    /// # Errors
    /// If the layout does not suit the model or the devices.
    pub fn trainer_job(
        &self,
        trainer: Trainer,
        layout: &Layout,
    ) -> Result<(TrainerJob, Option<Obstacle>), Rejection> {
        let theirs = self.with_profile(&self.profile().with_framework(trainer.framework()));
        let obstacle = self.try_layout(trainer, &theirs, 0.0, layout).err();
        let split = Split::new(&theirs, layout).or_else(|_| Split::new(self, layout))?;
        Ok((TrainerJob::planned(trainer, &split), obstacle))
    }

    /// `theirs` is this job under the trainer's rules and habits.
    fn try_layout(
        &self,
        trainer: Trainer,
        theirs: &Self,
        headroom_gib: f64,
        layout: &Layout,
    ) -> Result<Estimate, Obstacle> {
        let split = Split::new(theirs, layout).map_err(Obstacle::Rejected)?;
        split.check().map_err(Obstacle::Rejected)?;
        if let Some(what) = trainer.lacks(&split) {
            return Err(Obstacle::NoFlag(what));
        }
        let mut estimate = theirs.estimate(layout).map_err(Obstacle::Rejected)?;
        let priced = self
            .under_rules_of(trainer)
            .estimate(layout)
            .map_err(Obstacle::Rejected)?;
        estimate.time = priced.time;
        estimate.mfu = priced.mfu;
        let fits = estimate.fits() && estimate.headroom_gib() >= headroom_gib;
        fits.then_some(estimate).ok_or(Obstacle::Memory)
    }

    fn under_rules_of(&self, trainer: Trainer) -> Self {
        let mut planner = *self;
        planner.rules = trainer.framework();
        planner
    }

    fn substitute(
        &self,
        trainer: Trainer,
        theirs: &Self,
        space: &Space,
        layout: &Layout,
    ) -> Option<Estimate> {
        let suits = |layout: &Layout| {
            self.try_layout(trainer, theirs, self.headroom(space).gib(), layout)
                .ok()
        };
        let sharded = Layout {
            zero: space.zero.unwrap_or(Zero::Weights),
            stage_layers: space.stage_layers,
            reuse_fp32_param: space.reuse_fp32_param == Some(true),
            ..*layout
        };
        let space = Space {
            loss_chunks: space
                .loss_chunks
                .or((trainer != Trainer::Torchtitan).then_some(1)),
            ..*space
        };
        let best_of = |planner: &Self| {
            let mut best = [Estimate::default(); 8];
            let found = planner.search(&space, &mut best).found;
            best[..found]
                .iter()
                .find_map(|estimate| suits(&estimate.layout))
        };
        // The search under this planner's own constants comes first, since the plan has ranked what it finds.
        let twin = suits(&sharded).filter(|_| layout.pp > 1);
        twin.or_else(|| best_of(&self.under_rules_of(trainer)))
            .or_else(|| best_of(theirs))
    }
}
