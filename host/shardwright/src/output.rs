//! Where results go: standard output, as JSON or aligned tables, and files that appear whole.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Stdout, Write};
use std::path::Path;

/// How a command that ran to its end answers: exit status 0 or 1.
pub enum Answer {
    Yes,
    No,
}

/// Buffered standard output, on which a closed pipe is no error.
pub struct Output {
    wants_json: bool,
    stdout: BufWriter<Stdout>,
}

impl Output {
    pub fn new(wants_json: bool) -> Self {
        let stdout = BufWriter::new(io::stdout());
        Self { wants_json, stdout }
    }

    pub fn wants_json(&self) -> bool {
        self.wants_json
    }

    /// Prints one value on one line.
    pub fn json(&mut self, value: &impl serde::Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut *self, value)?;
        writeln!(self)
    }

    /// Prints aligned columns. Those whose cells all start with a digit align right.
    pub fn table(&mut self, header: &[&str], rows: &[Vec<String>]) -> io::Result<()> {
        let header: Vec<String> = header.iter().map(|&title| title.to_owned()).collect();
        let rows: Vec<Vec<String>> = rows
            .iter()
            .map(|row| row.iter().map(|cell| printable(cell)).collect())
            .collect();
        let columns: Vec<(usize, bool)> = (0..header.len())
            .map(|column| {
                let cells = || rows.iter().filter_map(|row| row.get(column));
                let width = cells()
                    .chain([&header[column]])
                    .map(|cell| cell.chars().count());
                let numeric =
                    cells().all(|cell| cell.starts_with(|c: char| c.is_ascii_digit() || c == '-'));
                (width.max().unwrap_or(0), numeric)
            })
            .collect();
        for row in std::iter::once(&header).chain(&rows) {
            let cells = row.iter().zip(&columns).map(|(cell, &(width, numeric))| {
                if numeric {
                    format!("{cell:>width$}")
                } else {
                    format!("{cell:<width$}")
                }
            });
            writeln!(self, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}

/// Escapes control characters, so that a name from a file cannot drive the terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

fn ignore_closed_pipe<T>(result: io::Result<T>, instead: T) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(instead),
        other => other,
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        ignore_closed_pipe(self.stdout.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        ignore_closed_pipe(self.stdout.flush(), ())
    }
}

/// Replaces `path` only once all of it is written. A device or a pipe is written to, not replaced.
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
