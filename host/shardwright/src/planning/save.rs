//! Writing a result without harming what is there.

use std::path::Path;

use anyhow::{Context, ensure};

use crate::output::write_whole;

/// Replaces `path` only once the text is whole, and never if it is the file that the text was made
/// from.
pub fn save(path: &Path, text: &str, input: &Path) -> anyhow::Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    ensure!(
        input.canonicalize().ok().as_ref() != Some(&target),
        "{} is the input; choose another name for the output",
        path.display()
    );
    write_whole(path, |file| file.write_all(text.as_bytes()))
        .with_context(|| format!("cannot write {}", path.display()))
}
