//! Running a checkpoint command for a caller in this process, who gets its JSON and its remarks as values.
//!
//! The caller names options as the flags do, so that a new flag needs nothing here.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::{ArgAction, CommandFactory, Parser};
use shardwright_commands::Error;
use shardwright_reshard_io::{Checkpoint, ReshardOptions};

use crate::output::Output;
use crate::{Cli, Command, caller};

/// The value of one option.
pub enum Value {
    /// On or off.
    Switch(bool),
    /// One word, or a list.
    Words(Vec<OsString>),
}

/// A command with its arguments.
pub struct Call(Command);

impl Call {
    /// `options` are named as the flags are, with `_` for `-`.
    pub fn new(
        name: &str,
        operands: Vec<OsString>,
        options: Vec<(String, Value)>,
    ) -> anyhow::Result<Self> {
        let cli = Cli::command();
        let command = cli.find_subcommand(name);
        let command = command.ok_or_else(|| anyhow::anyhow!("there is no command {name:?}"))?;
        let mut words = vec!["shardwright".into(), name.into()];
        for (option, value) in options {
            words.extend(spell(command, &option, value)?);
        }
        words.push("--".into());
        words.extend(operands);
        let cli = Cli::try_parse_from(words).map_err(|error| {
            // The paragraphs after the first are advice for a terminal.
            let text = error.to_string();
            let cause = text.split("\n\n").next().unwrap_or_default();
            let words = Vec::from_iter(cause.trim_start_matches("error: ").split_whitespace());
            anyhow::anyhow!(words.join(" "))
        })?;
        Ok(Self(cli.command))
    }

    /// Returns the JSON, and what the command would have said on standard error. Setting `stop`
    /// ends the reading of checkpoints.
    pub fn run(self, stop: Arc<AtomicBool>) -> anyhow::Result<(Vec<u8>, Vec<String>)> {
        let mut out = Output::in_memory();
        let (answer, remarks) = caller::serve(Some(stop), || crate::run(self.0, &mut out));
        answer.map(|_| (out.into_bytes(), remarks))
    }

    /// Opens the checkpoint of an `inspect` command.
    pub fn checkpoint(self) -> anyhow::Result<Checkpoint> {
        match self.0 {
            Command::Checkpoints(command) => caller::serve(None, || command.checkpoint()).0,
            _ => anyhow::bail!("this command opens no checkpoint"),
        }
    }

    /// The layout and rules of a `reshard` command.
    pub fn reshard_options(self) -> anyhow::Result<ReshardOptions> {
        match self.0 {
            Command::Checkpoints(command) => caller::serve(None, || command.options()).0,
            _ => anyhow::bail!("this command cuts no tensors"),
        }
    }
}

/// The words that give one option on a command line.
fn spell(command: &clap::Command, option: &str, value: Value) -> anyhow::Result<Vec<OsString>> {
    let find = |long: &str| {
        command
            .get_arguments()
            .find(|flag| flag.get_long() == Some(long))
    };
    let long = option.trim_end_matches('_').replace('_', "-");
    let with_value = |word: &OsStr| OsString::from_iter([OsStr::new(&format!("--{long}=")), word]);
    let switch =
        |long: &str, is_on: bool| Vec::from_iter(is_on.then(|| format!("--{long}").into()));
    let opposite = format!("no-{long}");
    Ok(match (find(&long), value) {
        (None, Value::Switch(is_on)) if find(&opposite).is_some() => switch(&opposite, !is_on),
        (None, _) => {
            let known = command.get_arguments().filter(|flag| !flag.is_hide_set());
            let known = known.filter_map(|flag| Some(flag.get_long()?.replace('-', "_")));
            return Err(Error::UnknownOption {
                option: option.to_owned(),
                known: known.collect(),
            }
            .into());
        }
        (Some(flag), Value::Switch(is_on)) if flag.get_action().takes_values() => {
            vec![with_value(is_on.to_string().as_ref())]
        }
        (Some(_), Value::Switch(false)) => switch(&opposite, find(&opposite).is_some()),
        (Some(_), Value::Switch(true)) => switch(&long, true),
        (Some(flag), Value::Words(words)) if matches!(flag.get_action(), ArgAction::Append) => {
            words.iter().map(|word| with_value(word)).collect()
        }
        (Some(_), Value::Words(words)) => vec![with_value(&words.join(OsStr::new(",")))],
    })
}
