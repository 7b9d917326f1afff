//! Checks the dependencies against the table in ARCHITECTURE.md.

use crate::workspace::Crate;

/// One line for each dependency that the table does not allow. It governs all dependencies of a
/// core crate, and those within the workspace of any other.
pub fn unlisted(architecture: &str, crates: &[Crate]) -> Vec<String> {
    let mut problems = Vec::new();
    for member in crates {
        let row = architecture
            .lines()
            .find(|line| line.starts_with(&format!("| `{}` |", member.folder)));
        let Some(allowed) = row.and_then(|row| row.split('|').nth(3)) else {
            problems.push(format!("ARCHITECTURE.md has no row for {}", member.folder));
            continue;
        };
        for dependency in &member.dependencies {
            let is_governed =
                member.is_core() || crates.iter().any(|other| other.name == *dependency);
            let short = dependency.trim_start_matches("shardwright-");
            if is_governed && !allowed.contains(&format!("`{short}`")) {
                problems.push(format!(
                    "{} depends on {short}, which ARCHITECTURE.md does not list",
                    member.folder
                ));
            }
        }
    }
    problems
}

#[test]
fn an_edge_that_is_not_listed_is_reported() {
    let member = |folder: &str, name: &str, dependencies: &[&str]| Crate {
        name: name.into(),
        folder: folder.into(),
        is_published: true,
        dependencies: dependencies.iter().map(|&name| name.into()).collect(),
        ..Crate::default()
    };
    let crates = [
        member("core", "shardwright-core", &["libm", "rand"]),
        member(
            "host/io",
            "shardwright-io",
            &["shardwright-core", "shardwright-new", "toml"],
        ),
        member("new", "shardwright-new", &[]),
    ];
    let table = "| `core` | sums | `libm` | `rand` |\n| `host/io` | files | `core` | nothing |";
    let expected = [
        "core depends on rand, which ARCHITECTURE.md does not list",
        "host/io depends on new, which ARCHITECTURE.md does not list",
        "ARCHITECTURE.md has no row for new",
    ];
    assert_eq!(unlisted(table, &crates), expected);
}
