//! Proves that a crate needs neither `std` nor an allocator.
//!
//! The probe is a `no_std` static library outside the workspace, where no other member can switch
//! features on. Linking `std` clashes with its panic handler, and linking `alloc` finds no allocator.

use std::path::Path;

use anyhow::Context;
use xshell::{Shell, cmd};

use crate::workspace::{Crate, Workspace};

pub const BARE_METAL: &str = "thumbv7em-none-eabihf";

/// It uses the core crates and their bridges together, and is held to the same proof.
const NO_STD_EXAMPLE: &str = "examples/no-std";

/// Features of `hccl-sys` that exist to use the operating system.
const STD_FEATURES: [&str; 2] = ["load", "schedule"];

const PROGRAM: &str = "#![no_std]
// A dependency that is never named is not linked.
pub extern crate probed;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! { loop {} }
";

const ALLOCATOR: &str = "struct Full;
unsafe impl core::alloc::GlobalAlloc for Full {
    unsafe fn alloc(&self, _: core::alloc::Layout) -> *mut u8 { core::ptr::null_mut() }
    unsafe fn dealloc(&self, _: *mut u8, _: core::alloc::Layout) {}
}
#[global_allocator]
static ALLOCATOR: Full = Full;
";

/// Writes a probe into `folder`. It has an allocator only with the `alloc` feature.
fn write(
    shell: &Shell,
    folder: &Path,
    name: &str,
    path: &Path,
    features: &[&str],
) -> anyhow::Result<()> {
    // JSON's strings and lists are TOML's too.
    let [name, path, listed] = [
        serde_json::json!(name),
        serde_json::json!(path),
        serde_json::json!(features),
    ];
    let manifest = format!(
        "[package]\nname = 'probe'\nedition = '2024'\n[lib]\npath = 'lib.rs'\ncrate-type = ['staticlib']\n\
         [dependencies]\nprobed = {{ package = {name}, path = {path}, features = {listed} }}\n\
         [profile.dev]\npanic = 'abort'\ndebug = false\n[workspace]\n"
    );
    let program = match features {
        [feature] if STD_FEATURES.contains(feature) => "pub extern crate probed;".to_owned(),
        _ if features.contains(&"alloc") => [PROGRAM, ALLOCATOR].concat(),
        _ => PROGRAM.to_owned(),
    };
    shell.write_file(folder.join("Cargo.toml"), manifest)?;
    Ok(shell.write_file(folder.join("lib.rs"), program)?)
}

/// Runs Cargo on a probe of each core crate, for each set of features that `sets` gives.
fn for_each_probe(
    shell: &Shell,
    workspace: &Workspace,
    sets: impl Fn(&Crate) -> Vec<Vec<&str>>,
    arguments: impl Fn(&[&str]) -> Vec<&'static str>,
) -> anyhow::Result<()> {
    let (folder, target) = (shell.create_temp_dir()?, workspace.target.join("probe"));
    let manifest = folder.path().join("Cargo.toml");
    let is_probed = |member: &&Crate| member.is_core() || member.folder == NO_STD_EXAMPLE;
    for member in workspace.crates.iter().filter(is_probed) {
        for features in sets(member) {
            println!("{} {features:?}", member.folder);
            write(
                shell,
                folder.path(),
                &member.name,
                &workspace.root.join(&member.folder),
                &features,
            )?;
            shell.copy_file("Cargo.lock", folder.path())?;
            let arguments = arguments(&features);
            let cargo = cmd!(
                shell,
                "cargo {arguments...} --quiet --manifest-path {manifest} --target-dir {target}"
            );
            cargo
                .env("RUSTFLAGS", "-D warnings")
                .quiet()
                .run()
                .with_context(|| format!("{} with {features:?} fails on its own", member.folder))?;
        }
    }
    Ok(())
}

/// Builds each core crate alone, bare and with each of its features.
pub fn on_this_machine(shell: &Shell, workspace: &Workspace) -> anyhow::Result<()> {
    fn sets(member: &Crate) -> Vec<Vec<&str>> {
        [vec![]]
            .into_iter()
            .chain(member.features.iter().map(|feature| vec![feature.as_str()]))
            .collect()
    }
    for_each_probe(shell, workspace, sets, |features| {
        vec![if features.is_empty() {
            "build"
        } else {
            "check"
        }]
    })
}

/// Checks them for 32-bit Arm with no operating system, which also lacks 64-bit atomics.
pub fn on_bare_metal(shell: &Shell, workspace: &Workspace, sources: &Path) -> anyhow::Result<()> {
    fn sets(member: &Crate) -> Vec<Vec<&str>> {
        vec![
            vec![],
            member
                .features
                .iter()
                .map(String::as_str)
                .filter(|feature| !STD_FEATURES.contains(feature))
                .collect(),
        ]
    }
    // Both are unsupported switches, so they are set for these commands alone.
    let _switches = [
        shell.push_env("RUSTC_BOOTSTRAP", "1"),
        shell.push_env("__CARGO_TESTS_ONLY_SRC_ROOT", sources),
    ];
    for_each_probe(shell, workspace, sets, |_| {
        vec!["check", "-Zbuild-std=core,alloc", "--target", BARE_METAL]
    })
}

#[test]
fn the_probe_fails_for_a_crate_that_uses_std_or_allocates() {
    let shell = Shell::new().unwrap();
    let folder = shell.create_temp_dir().unwrap();
    let (suspect, probe) = (folder.path().join("suspect"), folder.path().join("probe"));
    let manifest = "[package]\nname = 'suspect'\nedition = '2024'\n[features]\nalloc = []\n";
    shell
        .write_file(suspect.join("Cargo.toml"), manifest)
        .unwrap();
    shell.change_dir(shell.create_dir(&probe).unwrap());
    let complaint = |source: &str, features: &[&str]| {
        shell
            .write_file(suspect.join("src/lib.rs"), source)
            .unwrap();
        write(&shell, &probe, "suspect", &suspect, features).unwrap();
        let output = cmd!(shell, "cargo check --quiet --offline --target-dir target")
            .ignore_status()
            .output()
            .unwrap();
        shell.remove_path("target").unwrap();
        (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
    };
    assert_eq!(complaint("#![no_std]", &[]), None);
    assert!(complaint("", &[]).unwrap().contains("duplicate lang item"));
    assert!(
        complaint("#![no_std] extern crate alloc;", &[])
            .unwrap()
            .contains("no global memory allocator")
    );
    assert_eq!(
        complaint("#![no_std] extern crate alloc;", &["alloc"]),
        None
    );
}
