//! Measures the terminal, and draws on the whole of it for commands that stay live.
//!
//! A [`Screen`] uses the terminal's alternate screen, so the shell's text is back when it is
//! dropped. Every other mode is set and reset within one frame.

use std::io::{self, Write};

use nix::libc;

const ENTER_ALTERNATE_SCREEN: &str = "\x1b[?1049h";
const LEAVE_ALTERNATE_SCREEN: &str = "\x1b[?1049l";
/// Moves to the top left, and turns wrapping off, since a character may be two columns wide.
const BEGIN_FRAME: &str = "\x1b[H\x1b[?7l";
const END_FRAME: &str = "\x1b[?7h";
const CLEAR_LINE: &str = "\x1b[2K";
const CLEAR_BELOW: &str = "\x1b[J";
const RESET_STYLE: &str = "\x1b[0m";

/// A terminal's size, in characters.
#[derive(Clone, Copy)]
pub struct Size {
    pub columns: usize,
    pub rows: usize,
}

impl Size {
    /// For a terminal that does not know its size, such as a serial line.
    const DEFAULT: Self = Self {
        columns: 80,
        rows: 24,
    };

    /// `None` if standard output is no terminal, or does not know its size.
    pub fn of_stdout() -> Option<Self> {
        let mut size = libc::winsize {
            ws_row: 0,
            ws_col: 0,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        #[expect(
            unsafe_code,
            reason = "the standard library cannot ask a terminal's size"
        )]
        // SAFETY: this request writes one `winsize`, and `size` outlives the call.
        let status = unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, &raw mut size) };
        (status == 0 && size.ws_col > 0 && size.ws_row > 0).then_some(Self {
            columns: size.ws_col.into(),
            rows: size.ws_row.into(),
        })
    }

    /// The size that a [`Screen`] has now.
    pub fn of_screen() -> Self {
        Self::of_stdout().unwrap_or(Self::DEFAULT)
    }
}

/// The whole terminal, until this is dropped.
pub struct Screen(io::Stdout);

impl Screen {
    pub fn enter() -> io::Result<Self> {
        let mut screen = Self(io::stdout());
        screen.write(ENTER_ALTERNATE_SCREEN)?;
        Ok(screen)
    }

    /// Replaces the screen's text with as much of `text` as fits.
    pub fn draw(&mut self, text: &str, size: Size) -> io::Result<()> {
        let mut frame = BEGIN_FRAME.to_owned();
        for line in fit(text, size) {
            frame.extend([CLEAR_LINE, &line, "\n"]);
        }
        frame.extend([CLEAR_BELOW, END_FRAME]);
        self.write(&frame)
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        self.0.write_all(text.as_bytes())?;
        self.0.flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // The write fails only if the terminal has gone.
        self.write(LEAVE_ALTERNATE_SCREEN).ok();
    }
}

/// The lines of `text` that fit above the last row, which is the cursor's.
fn fit(text: &str, size: Size) -> Vec<String> {
    let room = size.rows.saturating_sub(1);
    let mut lines: Vec<_> = text.lines().map(str::to_owned).collect();
    if lines.len() > room && room > 0 {
        let hidden = lines.len() - room + 1;
        lines[room - 1] = format!("… {hidden} more lines; --once prints them all");
    }
    let shown = lines.iter().take(room);
    shown.map(|line| clip(line, size.columns)).collect()
}

/// Cuts a line that is wider than `columns`, and ends it with an ellipsis.
fn clip(line: &str, columns: usize) -> String {
    let mut overflow = visible_offsets(line).skip(columns.saturating_sub(1));
    let (Some(last), Some(_)) = (overflow.next(), overflow.next()) else {
        return line.to_owned();
    };
    let kept = &line[..last];
    let reset = if kept.contains('\x1b') {
        RESET_STYLE
    } else {
        ""
    };
    format!("{kept}…{reset}")
}

/// The number of characters that a terminal shows for `line`.
pub fn visible_width(line: &str) -> usize {
    visible_offsets(line).count()
}

/// The offset of each character that is not part of a color's escape sequence.
fn visible_offsets(line: &str) -> impl Iterator<Item = usize> {
    let mut in_escape = false;
    line.char_indices().filter_map(move |(offset, character)| {
        let is_hidden = in_escape || character == '\x1b';
        in_escape = is_hidden && character != 'm';
        (!is_hidden).then_some(offset)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_fits_any_size_and_colors_take_no_room() {
        let fitted = |text, columns, rows| fit(text, Size { columns, rows });
        let red = "\x1b[31mémber\x1b[39m";
        assert_eq!(fitted(red, 5, 2), [red]);
        assert_eq!(fitted(red, 4, 2), ["\x1b[31mémb…\x1b[0m"]);
        assert_eq!(fitted("a\nb\nc", 8, 4), ["a", "b", "c"]);
        assert_eq!(fitted("a\nb\nc\nd", 9, 4), ["a", "b", "… 2 more…"]);
        assert_eq!(fitted("ab\ncd", 1, 1), [""; 0]);
    }
}
