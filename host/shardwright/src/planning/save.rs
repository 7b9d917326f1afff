//! Writing a result without harming what is there.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, ensure};

/// Replaces `path` only once the text is whole, and never if it is the file that the text was made
/// from.
pub fn save(path: &Path, text: &str, input: &Path) -> anyhow::Result<()> {
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    ensure!(
        input.canonicalize().ok().as_ref() != Some(&target),
        "{} is the input; choose another name for the output",
        path.display()
    );
    let write = || {
        if target.exists() && !target.is_file() {
            // A device or a pipe is written to, not replaced.
            return std::fs::write(&target, text);
        }
        let folder = target
            .parent()
            .filter(|folder| !folder.as_os_str().is_empty())
            .unwrap_or(Path::new("."));
        let mut file =
            tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))?;
        file.write_all(text.as_bytes())?;
        file.persist(&target)
            .map(drop)
            .map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
