//! Prints lines and tables on standard output, for all commands.
//!
//! Names and tags come from a catalog that others write, so text from the API passes through
//! [`printable`] before it reaches the terminal.

use std::io::{ErrorKind, Write};

use comfy_table::{Attribute, Cell, Table, presets};

use super::color;
use super::screen::visible_width;

/// Prints a line. Unlike `println!`, this does not panic when the reader, such as `head`, has gone.
pub fn print(text: String) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Replaces control characters, which a terminal would obey.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// Shortens an RFC 3339 time from the API to whole seconds.
pub fn whole_seconds(time: &str) -> String {
    match time.split_once('.') {
        Some((seconds, _)) => printable(&format!("{seconds}Z")),
        None => printable(time),
    }
}

/// Lays out a table without borders. Each cell is made printable.
pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    lay_out(&header, rows.map(Vec::from))
}

/// A row of a table, with remarks that may be too long for a column.
pub struct NotedRow<const N: usize> {
    pub cells: [String; N],
    pub notes: Vec<String>,
}

/// Like [`table`], but leaves out the columns that are empty. The notes are the last column, unless
/// that makes the table wider than `width`. Each then gets a line of its own, under its row.
pub fn table_with_notes<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = NotedRow<N>>,
    width: Option<usize>,
) -> String {
    let rows: Vec<_> = rows.collect();
    let is_used = |column: &usize| rows.iter().any(|row| !row.cells[*column].is_empty());
    let columns: Vec<_> = (0..N).filter(|it| rows.is_empty() || is_used(it)).collect();
    let header: Vec<_> = columns.iter().map(|column| header[*column]).collect();
    let cells = |row: &NotedRow<N>| Vec::from_iter(columns.iter().map(|it| row.cells[*it].clone()));

    if rows.iter().any(|row| !row.notes.is_empty()) {
        let with_notes = |row| [cells(row), vec![row.notes.join("; ")]].concat();
        let wide_header = [&header[..], &["NOTES"]].concat();
        let wide = lay_out(&wide_header, rows.iter().map(with_notes));
        if width.is_none_or(|width| wide.lines().all(|line| visible_width(line) <= width)) {
            return wide;
        }
    }
    let narrow = lay_out(&header, rows.iter().map(cells));
    let mut lines = narrow.lines().map(str::to_owned);
    let mut shown = Vec::from_iter(lines.next());
    for (line, row) in lines.zip(&rows) {
        shown.push(line);
        shown.extend(
            row.notes
                .iter()
                .map(|note| format!("  {}", printable(note))),
        );
    }
    shown.join("\n")
}

fn lay_out(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).style_text_only();
    if color::is_disabled() {
        table.force_no_tty();
    }
    let headings = header.iter().map(Cell::new);
    table.set_header(headings.map(|cell| cell.add_attribute(Attribute::Bold)));
    for row in rows {
        let cells = header.iter().zip(row);
        table.add_row(cells.map(|(column, text)| color::cell(column, &printable(&text))));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
