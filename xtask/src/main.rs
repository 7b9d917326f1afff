//! The project's checks and benchmarks: `cargo xtask --help`.

mod ci;
mod edges;
mod fuzz;
mod probe;
mod python;
mod scripts;
mod workspace;

use clap::Parser;
use xshell::{Shell, cmd};

use workspace::Workspace;

/// The project's checks and benchmarks.
#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Formatting, lints, tests, documentation, dependency edges and `no_std` proofs
    Ci {
        /// Fail, and do not skip, where a check needs a tool that is not installed
        #[arg(long)]
        require_all: bool,
        /// Run only these steps
        steps: Vec<String>,
    },
    /// Build everything, optimised
    Build,
    /// Run `criterion` and the comparisons with other software in xtask/bench, or those named
    Bench { names: Vec<String> },
    /// Run the checks against other software in xtask/interop, or those named
    Interop { names: Vec<String> },
    /// Verify the schedules of all shapes up to 12 x 16, and of 64 x 8, and try every order of publishing
    Sweep,
    /// Run the fuzz targets, or those named
    Fuzz {
        /// For each target
        #[arg(long, default_value_t = 120)]
        seconds: u32,
        targets: Vec<String>,
    },
}

fn main() -> anyhow::Result<()> {
    let task = Task::parse();
    let shell = Shell::new()?;
    let workspace = Workspace::load(&shell)?;
    match task {
        Task::Ci { require_all, steps } => ci::run(&shell, &workspace, &steps, require_all)?,
        Task::Build => cmd!(shell, "cargo build --release --workspace").run()?,
        Task::Bench { names } => scripts::bench(&shell, &workspace, &names)?,
        Task::Interop { names } => scripts::interop(&shell, &workspace, &names)?,
        Task::Sweep => {
            let package = "shardwright-det-pipeline";
            cmd!(
                shell,
                "cargo test --release -p {package} --test pipeline -- --ignored --nocapture"
            )
            .run()?;
            let package = "shardwright-tensor-files";
            cmd!(
                shell,
                "cargo test --release -p {package} --lib -- --ignored --nocapture"
            )
            .run()?;
        }
        Task::Fuzz { seconds, targets } => fuzz::run(&shell, &workspace, &targets, seconds)?,
    }
    Ok(())
}
