//! The `shardwright` command line: arguments in, tables, JSON and pages out.

mod checkpoints;
mod collectives;
mod groups;
mod output;
mod planning;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use output::{Answer, Output};

/// Plan distributed training, reshard checkpoints and sum with identical bits.
#[derive(Parser)]
#[command(name = "shardwright", version)]
struct Cli {
    /// Print only JSON on standard output
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Planning(planning::Command),
    #[command(flatten)]
    Groups(groups::Command),
    #[command(flatten)]
    Collectives(collectives::Command),
    #[command(flatten)]
    Checkpoints(checkpoints::Command),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn run(command: Command, out: &mut Output) -> anyhow::Result<Answer> {
    let answer = match command {
        Command::Planning(command) => command.run(out)?,
        Command::Groups(command) => command.run(out)?,
        Command::Collectives(command) => command.run(out)?,
        Command::Checkpoints(command) => command.run(out)?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "shardwright", &mut script);
            out.write_all(&script)?;
            Answer::Yes
        }
    };
    out.flush()?;
    Ok(answer)
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    let mut out = Output::new(cli.json);
    match run(cli.command, &mut out) {
        Ok(Answer::Yes) => ExitCode::SUCCESS,
        Ok(Answer::No) => ExitCode::from(1),
        Err(error) => {
            // Nothing is left to report a failure to if these two fail.
            let _ = out.flush();
            let message = output::printable(&format!("{error:#}"));
            let _ = writeln!(std::io::stderr(), "error: {message}");
            ExitCode::from(2)
        }
    }
}
