//! `cargo xtask ci`. Steps that need more than Rust are skipped, aloud, where the tool is missing.

use std::time::Instant;

use anyhow::{Context, ensure};
use xshell::{Shell, cmd};

use crate::workspace::{Workspace, runs};
use crate::{edges, probe, python};

/// Crates outside the workspace, so that their dependencies stay out of the default build.
const ELASTIC_TRAINING: &str = "examples/elastic-training/Cargo.toml";
const FUZZ: &str = "fuzz/Cargo.toml";

/// A name, what it needs if that is missing, and the check.
type Step<'a> = (
    &'static str,
    Option<&'static str>,
    &'a dyn Fn() -> anyhow::Result<()>,
);

pub fn run(
    shell: &Shell,
    workspace: &Workspace,
    only: &[String],
    require_all: bool,
) -> anyhow::Result<()> {
    // The native module uses Python's stable interface, so checking it needs no interpreter.
    let _without_python = shell.push_env("PYO3_NO_PYTHON", "1");
    let lacks = |command: &[&str], what| (!runs(shell, command)).then_some(what);
    let no_mpi =
        lacks(&["mpirun"], "Open MPI").or(lacks(&["mpicc"], "Open MPI's headers and libclang"));
    // `link` needs the vendor's libraries, so only its probe checks it.
    let features = &workspace.features(if no_mpi.is_some() {
        &["link", "mpi"]
    } else {
        &["link"]
    });
    let sources = workspace.rust_sources(shell);
    let clippy = |flags: &[&str]| {
        let clippy = cmd!(shell, "cargo clippy --locked --all-targets {flags...}");
        Ok(clippy.args(["--", "-D", "warnings"]).run()?)
    };
    let target = workspace.target.to_string_lossy();
    let lint_outsider = |manifest| clippy(&["--manifest-path", manifest, "--target-dir", &target]);
    let steps: [Step<'_>; 13] = [
        ("format", None, &|| {
            cmd!(shell, "cargo fmt --all --check").run()?;
            [ELASTIC_TRAINING, FUZZ].iter().try_for_each(|manifest| {
                Ok(cmd!(shell, "cargo fmt --check --manifest-path {manifest}").run()?)
            })
        }),
        ("edges", None, &|| {
            let problems = edges::unlisted(&shell.read_file("ARCHITECTURE.md")?, &workspace.crates);
            ensure!(problems.is_empty(), problems.join("\n"));
            Ok(())
        }),
        ("clippy", None, &|| {
            clippy(&["--workspace", "--features", features])
        }),
        ("test", None, &|| {
            Ok(cmd!(
                shell,
                "cargo test --locked --workspace --features {features}"
            )
            .run()?)
        }),
        ("doc", None, &|| {
            let rustdoc = cmd!(
                shell,
                "cargo doc --locked --workspace --lib --no-deps --features {features}"
            );
            Ok(rustdoc.env("RUSTDOCFLAGS", "-D warnings").run()?)
        }),
        ("no-std", None, &|| probe::on_this_machine(shell, workspace)),
        (
            "bare-metal",
            sources.is_none().then_some("the rust-src component"),
            &|| probe::on_bare_metal(shell, workspace, sources.as_deref().context("no sources")?),
        ),
        // Building from the packs takes minutes, and is the `install` interop check.
        ("package", None, &|| {
            Ok(cmd!(
                shell,
                "cargo package --quiet --locked --workspace --allow-dirty --no-verify"
            )
            .run()?)
        }),
        ("clippy-example", None, &|| lint_outsider(ELASTIC_TRAINING)),
        ("clippy-fuzz", lacks(&["c++"], "a C++ compiler"), &|| {
            lint_outsider(FUZZ)
        }),
        (
            "python",
            lacks(&["ruff"], "ruff").or(lacks(&["mypy"], "mypy")),
            &|| python::lint_scripts(shell),
        ),
        ("wheel", python::wheel_needs(shell, workspace), &|| {
            python::test_wheel(shell, workspace)
        }),
        ("deny", lacks(&["cargo", "deny"], "cargo-deny"), &|| {
            Ok(cmd!(
                shell,
                "cargo deny --workspace --all-features check licenses bans sources"
            )
            .run()?)
        }),
    ];
    let names = steps.map(|step| step.0);
    ensure!(
        only.iter().all(|name| names.contains(&name.as_str())),
        "the steps are {}",
        names.join(", ")
    );

    let mut summary = Vec::new();
    if let Some(missing) = no_mpi {
        ensure!(!require_all, "the mpi feature needs {missing}");
        summary.push(format!("{:<15} left out: needs {missing}", "mpi feature"));
    }
    for (name, missing, check) in steps
        .into_iter()
        .filter(|step| only.is_empty() || only.iter().any(|name| name == step.0))
    {
        if let Some(missing) = missing {
            ensure!(!require_all, "the {name} step needs {missing}");
            summary.push(format!("{name:<15} skipped: needs {missing}"));
            continue;
        }
        println!("== {name}");
        let start = Instant::now();
        check().with_context(|| format!("the {name} step failed"))?;
        summary.push(format!(
            "{name:<15} passed in {:.0} s",
            start.elapsed().as_secs_f64()
        ));
    }
    println!("\n{}", summary.join("\n"));
    Ok(())
}
