//! The flags that make Megatron and torchtitan run a layout.

use serde_json::{Value, json};
use shardwright_cost_model::{Estimate, Framework, Layout, Planner, Space, Zero};

use super::report::{duration, estimate_json};

/// A flag with its values, one word each.
type Flag = Vec<String>;

macro_rules! flag {
    ($($word:expr),+) => { vec![$($word.to_string()),+] };
}

mod megatron;
mod torchtitan;

pub struct Launch {
    pub name: &'static str,
    /// The release whose flags these are.
    release: &'static str,
    planner: Planner,
    /// Why this framework cannot run the winner.
    obstacle: Option<String>,
    /// The winner, or else a substitute that this framework can run.
    estimate: Option<Estimate>,
    flags: Vec<Flag>,
}

/// The layout's estimate under this planner's framework, or what stands in its way.
fn try_layout(planner: &Planner, space: &Space, layout: &Layout) -> Result<Estimate, String> {
    let estimate = planner
        .check(layout)
        .and_then(|()| planner.estimate(layout))
        .map_err(|rejection| rejection.to_string())?;
    let fits = estimate.fits() && estimate.headroom_gib() >= space.headroom.gib();
    fits.then_some(estimate)
        .ok_or_else(|| "the first layout would need too much memory there".to_owned())
}

/// The winner under FSDP, which is all that torchtitan offers, or else the framework's own best.
fn substitute(planner: &Planner, space: &Space, winner: &Layout) -> Option<Estimate> {
    let mut sharded = *winner;
    sharded.zero = space.zero.unwrap_or(Zero::Weights);
    let twin = try_layout(planner, space, &sharded)
        .ok()
        .filter(|_| winner.pp > 1);
    twin.or_else(|| {
        let mut best = [Estimate::default()];
        (planner.search(space, &mut best).found == 1).then_some(best[0])
    })
}

pub fn for_each_framework(planner: &Planner, space: &Space, winner: &Estimate) -> Vec<Launch> {
    let launch = |name, release, framework, flags: fn(&Planner, &Estimate) -> Vec<Flag>| {
        let planner = planner.with_profile(&planner.profile().with_framework(framework));
        let (estimate, obstacle) = match try_layout(&planner, space, &winner.layout) {
            Ok(estimate) => (Some(estimate), None),
            Err(obstacle) => (substitute(&planner, space, &winner.layout), Some(obstacle)),
        };
        let flags = estimate
            .map(|estimate| flags(&planner, &estimate))
            .unwrap_or_default();
        Launch {
            name,
            release,
            planner,
            obstacle,
            estimate,
            flags,
        }
    };
    vec![
        launch(
            "megatron",
            "Megatron-LM (Core 0.21)",
            Framework::MegatronCore,
            megatron::flags,
        ),
        launch(
            "torchtitan",
            "torchtitan 0.2",
            Framework::Torchtitan,
            torchtitan::flags,
        ),
    ]
}

impl Launch {
    pub fn heading(&self) -> String {
        let release = self.release;
        match (&self.obstacle, &self.estimate) {
            (None, _) => format!("Flags for {release}:"),
            (Some(obstacle), None) => {
                format!("No flags for {release}: {obstacle}, and no other layout suits it.")
            }
            (Some(obstacle), Some(other)) => {
                let step = duration(other.time.total());
                format!(
                    "Flags for {release}. As {obstacle},\nthese are for {} ({step} there):",
                    other.layout
                )
            }
        }
    }

    /// The flags as continued lines for a POSIX shell.
    pub fn shell_lines(&self) -> Vec<String> {
        let mut lines: Vec<String> = Vec::new();
        for flag in &self.flags {
            // Only a pipeline's layout needs quotes, and it holds none itself.
            let words = flag.iter().map(|word| {
                if word.contains(['|', '*']) {
                    format!("'{word}'")
                } else {
                    word.clone()
                }
            });
            let text = words.collect::<Vec<_>>().join(" ");
            match lines.last_mut() {
                Some(line) if line.len() + text.len() < 100 => *line += &format!(" {text}"),
                Some(line) => {
                    *line += " \\";
                    lines.push(text);
                }
                None => lines.push(text),
            }
        }
        lines
    }

    pub fn json(&self) -> Value {
        json!({
            "release": self.release,
            "obstacle": self.obstacle,
            "layout": self.estimate.map(|estimate| estimate_json(&self.planner, &estimate)),
            "arguments": self.flags.concat(),
        })
    }
}
