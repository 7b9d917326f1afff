//! `plan`, `estimate` and `calibrate`.

#[allow(dead_code)]
pub mod layout_args;

use crate::output::{Answer, Output};

#[derive(clap::Subcommand)]
pub enum Command {}

impl Command {
    pub fn run(self, _out: &mut Output) -> anyhow::Result<Answer> {
        match self {}
    }
}
