//! The flags that make a training framework run a layout.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt;

use crate::{Estimate, Framework, Layout, Planner, Rejection, Space, Zero};

/// A flag with its values, one word each.
type Flag = Vec<String>;

macro_rules! flag {
    ($($word:expr),+) => { alloc::vec![$(alloc::string::ToString::to_string(&$word)),+] };
}

mod megatron;
mod torchtitan;

named_enum! {
    /// A trainer whose command line can be written.
    #[non_exhaustive]
    Trainer {
        /// Megatron-LM, on Megatron-Core.
        Megatron = "megatron",
        /// PyTorch's torchtitan.
        Torchtitan = "torchtitan",
    }
}

impl Trainer {
    /// The release whose flags are written.
    pub fn release(self) -> &'static str {
        match self {
            Self::Megatron => "Megatron-LM (Core 0.21)",
            Self::Torchtitan => "torchtitan 0.2",
        }
    }

    /// Whose rules and habits it follows.
    pub fn framework(self) -> Framework {
        match self {
            Self::Megatron => Framework::MegatronCore,
            Self::Torchtitan => Framework::Torchtitan,
        }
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
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rejected(rejection) => rejection.fmt(f),
            Self::Memory => f.write_str("the first layout would need too much memory there"),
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
    /// The layout that the flags are for, if any suits the trainer.
    pub estimate: Option<Estimate>,
    /// Flags with their values, one word each, in groups that read well on one line.
    pub flags: Vec<Vec<String>>,
}

impl Launch {
    /// The flags as the arguments of a process.
    pub fn arguments(&self) -> Vec<String> {
        self.flags.concat()
    }

    /// The flags as continued lines for a POSIX shell.
    pub fn shell_lines(&self) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        for flag in &self.flags {
            // Only a pipeline's layout needs quotes, and it holds none itself.
            let words = flag.iter().map(|word| {
                if word.contains(['|', '*']) {
                    alloc::format!("'{word}'")
                } else {
                    word.to_string()
                }
            });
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
        let asked_for = planner.try_layout(space, layout);
        let estimate = asked_for.ok().or_else(|| planner.substitute(space, layout));
        let flags = estimate.map(|estimate| match trainer {
            Trainer::Megatron => megatron::flags(&planner, &estimate),
            Trainer::Torchtitan => torchtitan::flags(&planner, &estimate),
        });
        Launch {
            trainer,
            planner,
            obstacle: asked_for.err(),
            estimate,
            flags: flags.unwrap_or_default(),
        }
    }

    fn try_layout(&self, space: &Space, layout: &Layout) -> Result<Estimate, Obstacle> {
        let estimate = self
            .check(layout)
            .and_then(|()| self.estimate(layout))
            .map_err(Obstacle::Rejected)?;
        let fits = estimate.fits() && estimate.headroom_gib() >= space.headroom.gib();
        fits.then_some(estimate).ok_or(Obstacle::Memory)
    }

    fn substitute(&self, space: &Space, layout: &Layout) -> Option<Estimate> {
        let sharded = Layout {
            zero: space.zero.unwrap_or(Zero::Weights),
            ..*layout
        };
        let twin = self.try_layout(space, &sharded).ok();
        twin.filter(|_| layout.pp > 1).or_else(|| self.best(space))
    }
}
