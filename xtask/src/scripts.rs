//! The Python scripts that compare us with other software.
//!
//! `NAME.py` runs from the root, in a virtual environment that has `NAME.requirements.txt`, with
//! `SHARDWRIGHT` naming the optimised binary. Files that start with `_` are shared code. A check
//! exits with a failure if it cannot run, and its last line says how much it compared.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::workspace::{Workspace, runs};

const CRITERION: &str = "criterion";

pub fn interop(shell: &Shell, workspace: &Workspace, names: &[String]) -> anyhow::Result<()> {
    let scripts = chosen(shell, "xtask/interop", names, &[])?;
    build_binary(shell, workspace)?;
    let mut failures = 0;
    for (name, script) in &scripts {
        let outcome = python(shell, workspace, script)
            .and_then(|python| Ok(python.ignore_status().output()?));
        let (passed, said) = match outcome {
            Ok(output) if output.status.success() => (true, output.stdout),
            Ok(output) => (false, [output.stdout, output.stderr].concat()),
            Err(error) => (false, format!("could not run: {error:#}").into_bytes()),
        };
        let said = String::from_utf8_lossy(&said);
        if !passed {
            eprintln!("{said}");
            failures += 1;
        }
        println!(
            "{name:<18} {}  {}",
            if passed { "pass" } else { "FAIL" },
            said.lines().last().unwrap_or_default()
        );
    }
    ensure!(
        failures == 0,
        "{failures} of {} checks failed",
        scripts.len()
    );
    Ok(())
}

pub fn bench(shell: &Shell, workspace: &Workspace, names: &[String]) -> anyhow::Result<()> {
    let scripts = chosen(shell, "xtask/bench", names, &[CRITERION])?;
    if names.is_empty() || names.iter().any(|name| name == CRITERION) {
        let features = workspace.features(&["link", "mpi"]);
        cmd!(
            shell,
            "cargo bench --workspace --features {features} --bench '*'"
        )
        .run()?;
    }
    if !scripts.is_empty() {
        build_binary(shell, workspace)?;
    }
    scripts
        .iter()
        .try_for_each(|(_, script)| Ok(python(shell, workspace, script)?.run()?))
}

/// The scripts of a folder that are named, or all.
fn chosen(
    shell: &Shell,
    folder: &str,
    names: &[String],
    also_known: &[&str],
) -> anyhow::Result<Vec<(String, PathBuf)>> {
    let named = |path: PathBuf| {
        Some((
            path.file_name()?.to_str()?.strip_suffix(".py")?.to_owned(),
            path,
        ))
    };
    let mut scripts: Vec<_> = shell
        .read_dir(folder)?
        .into_iter()
        .filter_map(named)
        .filter(|(name, _)| !name.starts_with('_'))
        .collect();
    let known: Vec<&str> = scripts
        .iter()
        .map(|(name, _)| name.as_str())
        .chain(also_known.iter().copied())
        .collect();
    ensure!(
        names.iter().all(|name| known.contains(&name.as_str())),
        "the names are {}",
        known.join(", ")
    );
    scripts.retain(|(name, _)| names.is_empty() || names.contains(name));
    Ok(scripts)
}

fn build_binary(shell: &Shell, workspace: &Workspace) -> anyhow::Result<()> {
    let mpi = runs(shell, &["mpicc"]).then_some("--features=mpi");
    cmd!(shell, "cargo build --quiet --release {mpi...}")
        .quiet()
        .run()?;
    shell.set_var("SHARDWRIGHT", workspace.target.join("release/shardwright"));
    if let Some(sources) = workspace.rust_sources(shell) {
        shell.set_var("SHARDWRIGHT_RUST_SOURCES", sources);
    }
    Ok(())
}

/// The command that runs `script`, once its requirements are installed.
fn python<'a>(shell: &'a Shell, workspace: &Workspace, script: &Path) -> anyhow::Result<Cmd<'a>> {
    let venv = workspace.venv();
    let python = venv.join("bin/python");
    if !python.exists() {
        cmd!(shell, "python3 -m venv {venv}")
            .quiet()
            .run()
            .context("Python 3 with venv is needed")?;
    }
    let requirements = script.with_extension("requirements.txt");
    if requirements.exists() {
        cmd!(
            shell,
            "{python} -m pip install --quiet --disable-pip-version-check -r {requirements}"
        )
        .quiet()
        .run()?;
    }
    Ok(cmd!(shell, "{python} {script}").quiet())
}
