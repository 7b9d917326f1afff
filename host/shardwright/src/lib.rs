//! The `shardwright` command line: arguments in, tables, JSON and pages out.
//!
//! This is a library only so that the Python wheel can hold the command. Programs should use the
//! crates that it is built from.

#[doc(hidden)]
pub mod call;
mod caller;
mod checkpoints;
mod collectives;
mod groups;
mod output;
mod planning;

use std::ffi::OsString;
use std::io::Write;
use std::process;
use std::sync::OnceLock;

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

/// The words that start this program again, if they are not its executable and its arguments.
static AGAIN: OnceLock<Vec<OsString>> = OnceLock::new();

/// This same command line, to be run in another process.
fn again() -> std::io::Result<process::Command> {
    let words = match AGAIN.get() {
        Some(words) => words.clone(),
        None => {
            let arguments = std::env::args_os().skip(1);
            [std::env::current_exe()?.into()]
                .into_iter()
                .chain(arguments)
                .collect()
        }
    };
    let mut command = process::Command::new(&words[0]);
    command.args(&words[1..]);
    Ok(command)
}

/// Runs a command line, and returns its exit status. An interpreter that hosts it gives as `again`
/// the whole command that the process was started with.
#[doc(hidden)]
pub fn main(arguments: impl IntoIterator<Item = OsString>, again: Option<Vec<OsString>>) -> u8 {
    if let Some(words) = again.filter(|words| !words.is_empty()) {
        AGAIN.get_or_init(|| words);
    }
    let cli = Cli::parse_from(arguments);
    let mut out = Output::new(cli.json);
    match run(cli.command, &mut out) {
        Ok(Answer::Yes) => 0,
        Ok(Answer::No) => 1,
        Err(error) => {
            // Nothing is left to report a failure to if these two fail.
            let _ = out.flush();
            let message = output::printable(&format!("{error:#}"));
            let _ = writeln!(std::io::stderr(), "error: {message}");
            2
        }
    }
}
