//! `schedule`, `sum` and `bench`.

use crate::output::{Answer, Output};

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _out: &mut Output) -> anyhow::Result<Answer> {
        match self {}
    }
}
