//! Lines and tables on standard output.

use std::io::{ErrorKind, Write};

use comfy_table::{Attribute, Cell, Table, presets};

use super::color;

/// Unlike `println!`, it does not panic when the reader, such as `head`, has gone.
pub fn print(text: String) -> anyhow::Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Control characters in names and tags must not reach the terminal.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).style_text_only();
    if color::is_unwanted() {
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
