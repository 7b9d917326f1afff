//! `cargo xtask fuzz`: every target of `fuzz/`, one after another.

use xshell::{Shell, cmd};

use crate::workspace::Workspace;

pub fn run(
    shell: &Shell,
    workspace: &Workspace,
    named: &[String],
    seconds: u32,
) -> anyhow::Result<()> {
    workspace.install(shell, "cargo-fuzz")?;
    let all = cmd!(shell, "cargo fuzz list").read()?;
    let targets: Vec<&str> = if named.is_empty() {
        all.lines().collect()
    } else {
        named.iter().map(String::as_str).collect()
    };
    for target in targets {
        // The first folder collects what the fuzzer finds; the second, if any, gives it a start.
        let corpus = shell.create_dir(format!("fuzz/corpus/{target}"))?;
        let seeds =
            Some(workspace.root.join("fuzz/seeds").join(target)).filter(|seeds| seeds.is_dir());
        let time = format!("-max_total_time={seconds}");
        // Without a sanitizer this runs on stable Rust; the code under test is safe Rust.
        cmd!(
            shell,
            "cargo fuzz run --sanitizer none {target} {corpus} {seeds...} -- {time} -timeout=20"
        )
        .run()?;
    }
    Ok(())
}
