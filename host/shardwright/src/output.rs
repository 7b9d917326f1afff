//! Where results go: standard output, as JSON or aligned tables that are written as they are made.

use std::borrow::Borrow;
use std::io::{self, BufWriter, ErrorKind, Stdout, Write};

use serde::Serialize;
use unicode_width::UnicodeWidthStr;

/// The rows that settle the widths of a table's columns. Later ones can only widen them.
const MEASURED_ROWS: usize = 10_000;

/// How a command that ran to its end answers: exit status 0 or 1.
pub enum Answer {
    Yes,
    No,
}

impl From<bool> for Answer {
    fn from(is_yes: bool) -> Self {
        if is_yes { Self::Yes } else { Self::No }
    }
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

    /// Prints one value on one line. It stops early if the reader has gone.
    pub fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        let mut serializer = serde_json::Serializer::with_formatter(&mut self.stdout, Printable);
        ignore_closed_pipe(value.serialize(&mut serializer).map_err(Into::into), ())?;
        writeln!(self)
    }

    /// Prints a report as JSON if that is wanted, and otherwise as `in_words` does.
    pub fn report(
        &mut self,
        report: &impl Serialize,
        in_words: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.wants_json {
            self.json(report)
        } else {
            in_words(self)
        }
    }

    /// Prints aligned columns. Those whose cells all start with a digit align right. It holds only
    /// the first rows, and stops early if the reader has gone.
    pub fn table(
        &mut self,
        header: &[&str],
        rows: impl IntoIterator<Item = impl Borrow<Vec<String>>>,
    ) -> io::Result<()> {
        let mut rows = rows.into_iter().map(|row| {
            let cells = row.borrow().iter().map(|cell| printable(cell));
            cells.collect::<Vec<_>>()
        });
        let first: Vec<_> = rows.by_ref().take(MEASURED_ROWS).collect();
        let mut columns: Vec<Column> = (0..header.len())
            .map(|column| Column::of(first.iter().filter_map(|row| row.get(column))))
            .collect();
        let header = header.iter().map(|&title| title.to_owned()).collect();
        let mut lines = std::iter::once(header).chain(first).chain(rows);
        let written = lines.try_for_each(|cells: Vec<String>| {
            let cells = cells.iter().zip(&mut columns);
            let cells: Vec<_> = cells.map(|(cell, column)| column.pad(cell)).collect();
            writeln!(self.stdout, "{}", cells.join("  ").trim_end())
        });
        ignore_closed_pipe(written, ())
    }
}

struct Column {
    width: usize,
    is_numeric: bool,
}

impl Column {
    fn of<'a>(mut cells: impl Iterator<Item = &'a String> + Clone) -> Self {
        let widths = cells.clone().map(|cell| cell.width());
        Self {
            width: widths.max().unwrap_or(0),
            is_numeric: cells
                .all(|cell| cell.starts_with(|c: char| c.is_ascii_digit() || c == '-')),
        }
    }

    fn pad(&mut self, cell: &str) -> String {
        let len = cell.width();
        self.width = self.width.max(len);
        let padding = " ".repeat(self.width - len);
        if self.is_numeric {
            padding + cell
        } else {
            cell.to_owned() + &padding
        }
    }
}

/// Control characters, line and paragraph separators, and the invisible characters that hide or
/// reorder text. The joiners are left alone, since some scripts spell with them.
fn drives_terminal(c: char) -> bool {
    c.is_control()
        || matches!(
            c,
            '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}'
                | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}'
        )
}

/// Escapes what could drive the terminal, so that a name from a file stays a name.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if drives_terminal(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Compact JSON that spells those characters as escapes, which every parser reads back as they were.
struct Printable;

impl serde_json::ser::Formatter for Printable {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        writer: &mut W,
        mut text: &str,
    ) -> io::Result<()> {
        while let Some((at, c)) = text.char_indices().find(|&(_, c)| drives_terminal(c)) {
            write!(writer, "{}\\u{:04x}", &text[..at], u32::from(c))?;
            text = &text[at + c.len_utf8()..];
        }
        writer.write_all(text.as_bytes())
    }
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
