//! Prints lines and tables on standard output, for all commands.
//!
//! Names and tags come from a catalog that others write, so text from the API passes through
//! [`printable`] before it reaches the terminal.

use std::io::{ErrorKind, Write};

use comfy_table::{Attribute, Cell, Table, presets};

use super::color;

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
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).style_text_only();
    if color::is_disabled() {
        table.force_no_tty();
    }
    table.set_header(header.map(|name| Cell::new(name).add_attribute(Attribute::Bold)));
    for row in rows {
        let cells = header.iter().zip(row);
        table.add_row(cells.map(|(column, text)| color::cell(column, &printable(&text))));
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}
