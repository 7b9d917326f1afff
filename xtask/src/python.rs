//! The steps of `cargo xtask ci` that need Python.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Context;
use xshell::{Shell, cmd};

use crate::workspace::Workspace;

const PACKAGE: &str = "host/python";

/// Runs ruff on all Python, and mypy on what is outside the wheel.
pub fn lint_scripts(shell: &Shell) -> anyhow::Result<()> {
    cmd!(shell, "ruff check").run()?;
    cmd!(shell, "ruff format --check").run()?;
    // One folder at a time, since scripts in two folders may share a name.
    let files = cmd!(shell, "ruff check --show-files").read()?;
    let package = shell.current_dir().join(PACKAGE);
    let scripts = files
        .lines()
        .filter(|file| file.ends_with(".py"))
        .map(Path::new)
        .filter(|file| !file.starts_with(&package));
    let folders: BTreeSet<_> = scripts.filter_map(Path::parent).collect();
    folders
        .iter()
        .try_for_each(|folder| Ok(cmd!(shell, "mypy {folder}").run()?))
}

/// What [`test_wheel`] needs, if it is missing.
pub fn wheel_needs(shell: &Shell, workspace: &Workspace) -> Option<&'static str> {
    let python = workspace.venv().join("bin/python");
    let probe = "from importlib.metadata import version; \
        [*map(version, 'accelerate lightning maturin mypy pytest torch transformers trl'.split())]";
    let found = cmd!(shell, "{python} -c {probe}").quiet().ignore_stderr();
    found
        .run()
        .is_err()
        .then_some("Python with .ci/wheel-requirements.txt, which .ci/run installs")
}

/// Builds the wheel, installs it, and checks its types, its stubs and its behaviour.
pub fn test_wheel(shell: &Shell, workspace: &Workspace) -> anyhow::Result<()> {
    let python = workspace.venv().join("bin/python");
    let maturin = workspace.venv().join("bin/maturin");
    let folder = workspace.target.join("wheel");
    shell.remove_path(&folder)?;
    cmd!(
        shell,
        "{maturin} build --interpreter {python} --out {folder}"
    )
    .run()?;
    let wheel = shell
        .read_dir(&folder)?
        .pop()
        .context("no wheel was built")?;
    cmd!(
        shell,
        "{python} -m pip install --quiet --no-deps --force-reinstall {wheel}"
    )
    .run()?;
    cmd!(shell, "{python} -m mypy {PACKAGE}/python").run()?;
    cmd!(shell, "{python} -m mypy.stubtest shardwright._native").run()?;
    Ok(cmd!(shell, "{python} -m pytest --quiet").run()?)
}
