//! What Cargo knows about the workspace, and where the tasks keep their tools.

use std::path::{Path, PathBuf};

use anyhow::Context;
use serde_json::Value;
use xshell::{Shell, cmd};

pub struct Workspace {
    pub root: PathBuf,
    pub target: PathBuf,
    pub crates: Vec<Crate>,
}

#[derive(Default)]
pub struct Crate {
    pub name: String,
    /// Its folder, from the root.
    pub folder: String,
    pub is_published: bool,
    pub features: Vec<String>,
    /// The packages that it needs to build, optional ones included.
    pub dependencies: Vec<String>,
}

impl Crate {
    /// The top level is the `no_std` core.
    pub fn is_core(&self) -> bool {
        self.is_published && !self.folder.contains('/')
    }

    fn parse(package: &Value, root: &Path) -> Option<Self> {
        let folder = Path::new(package["manifest_path"].as_str()?)
            .parent()?
            .strip_prefix(root)
            .ok()?;
        let needed = package["dependencies"]
            .as_array()?
            .iter()
            .filter(|dependency| dependency["kind"] != "dev");
        Some(Self {
            name: package["name"].as_str()?.to_owned(),
            folder: folder.to_str()?.replace('\\', "/"),
            is_published: package["publish"].is_null(),
            features: package["features"]
                .as_object()?
                .keys()
                .filter(|&name| name != "default")
                .cloned()
                .collect(),
            dependencies: needed
                .filter_map(|dependency| Some(dependency["name"].as_str()?.to_owned()))
                .collect(),
        })
    }
}

impl Workspace {
    /// Also moves the shell to the root, and puts our own tools first on its path.
    pub fn load(shell: &Shell) -> anyhow::Result<Self> {
        let metadata: Value = serde_json::from_str(
            &cmd!(shell, "cargo metadata --no-deps --format-version 1").read()?,
        )?;
        let path = |key: &str| {
            metadata[key]
                .as_str()
                .map(PathBuf::from)
                .context("Cargo's metadata lacks a folder")
        };
        let (root, target) = (path("workspace_root")?, path("target_directory")?);
        let packages = metadata["packages"].as_array().into_iter().flatten();
        let crates = packages
            .map(|package| Crate::parse(package, &root))
            .collect::<Option<_>>();
        let workspace = Self {
            crates: crates.context("Cargo's metadata has an unknown form")?,
            root,
            target,
        };

        shell.change_dir(&workspace.root);
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let paths = [workspace.tools().join("bin")]
            .into_iter()
            .chain(std::env::split_paths(&inherited));
        shell.set_var("PATH", std::env::join_paths(paths)?);
        Ok(workspace)
    }

    /// Where `.ci/run` and the tasks install programs.
    pub fn tools(&self) -> PathBuf {
        self.root.join("target/tools")
    }

    /// The Python environment of the scripts and of the wheel's tests. `SHARDWRIGHT_VENV` names one
    /// to use in place of our own.
    pub fn venv(&self) -> PathBuf {
        std::env::var_os("SHARDWRIGHT_VENV")
            .map_or_else(|| self.tools().join("venv"), PathBuf::from)
    }

    /// Compiles a Cargo subcommand, unless it is installed.
    pub fn install(&self, shell: &Shell, tool: &str) -> anyhow::Result<()> {
        if !runs(shell, &["cargo", tool.trim_start_matches("cargo-")]) {
            let tools = self.tools();
            cmd!(shell, "cargo install --locked --root {tools} {tool}").run()?;
        }
        Ok(())
    }

    /// The sources of the standard library, for targets that are not installed.
    pub fn rust_sources(&self, shell: &Shell) -> Option<PathBuf> {
        let sysroot = cmd!(shell, "rustc --print sysroot").read().ok()?;
        let places = [PathBuf::from(sysroot), self.tools().join("rust-src")];
        places
            .map(|place| place.join("lib/rustlib/src/rust/library"))
            .into_iter()
            .find(|sources| sources.is_dir())
    }

    /// Every feature of every crate but those `without`, for `--features`.
    pub fn features(&self, without: &[&str]) -> String {
        let all = self.crates.iter().flat_map(|member| {
            member
                .features
                .iter()
                .map(move |feature| (&member.name, feature))
        });
        let wanted = all.filter(|(_, feature)| !without.contains(&feature.as_str()));
        wanted
            .map(|(name, feature)| format!("{name}/{feature}"))
            .collect::<Vec<_>>()
            .join(",")
    }
}

/// Whether a command is installed.
pub fn runs(shell: &Shell, command: &[&str]) -> bool {
    shell
        .cmd(command[0])
        .args(&command[1..])
        .arg("--version")
        .quiet()
        .ignore_stdout()
        .ignore_stderr()
        .run()
        .is_ok()
}
