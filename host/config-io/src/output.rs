//! Writing a file so that it appears whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use crate::Error;

/// Replaces `path` only once all of it is written. A device or a pipe is written to, not replaced.
///
/// # Errors
/// If `write` or the operating system fails. A file that was there is then unchanged.
pub fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered).and_then(|()| buffered.flush())
    };
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if target.exists() && !target.is_file() {
        return fill(&File::create(&target)?);
    }
    let folder = target
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    fill(file.as_file())?;
    file.persist(&target)
        .map(drop)
        .map_err(|failure| failure.error)
}

pub(crate) fn write_text(path: &Path, text: &str) -> Result<(), Error> {
    write_whole(path, |file| file.write_all(text.as_bytes())).map_err(|cause| Error::Write {
        place: path.display().to_string(),
        cause,
    })
}
