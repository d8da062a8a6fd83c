//! Chooses the colors of table cells.
//!
//! `terminal::table` calls this for each cell, and shows the colors only on a terminal.

use comfy_table::{Cell, Color};

/// Whether the environment asks for output without colors.
pub fn is_disabled() -> bool {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    !variable("NO_COLOR").is_empty() || variable("TERM") == "dumb"
}

/// Colors `text` by its column's heading, so that the same column looks alike in every table.
pub fn cell(column: &str, text: &str) -> Cell {
    let color = match column {
        "POOL" => text.rsplit('/').next().and_then(pool_color),
        "HEALTH" | "STATE" => state_color(text),
        "PHASE" => phase_color(text),
        "POLICY" if text == "behind" => Some(Color::Yellow),
        "KIND" => Some(Color::Red),
        "ERRORS" if text.ends_with('%') && text != "0%" => Some(Color::Red),
        "SERVING" if text.starts_with("0 ") => Some(Color::Red),
        "GOES TO" if matches!(text, "nothing" | "shut") => Some(Color::Red),
        _ => None,
    };
    match color {
        Some(color) => Cell::new(text).fg(color),
        None => Cell::new(text),
    }
}

fn pool_color(name: &str) -> Option<Color> {
    Some(match name {
        "blue" => Color::Blue,
        "green" => Color::Green,
        "yellow" => Color::Yellow,
        "red" => Color::Red,
        "cyan" => Color::Cyan,
        "purple" | "magenta" => Color::DarkMagenta,
        "orange" => Color::AnsiValue(208),
        _ if name.contains("canary") => Color::Magenta,
        _ => return None,
    })
}

fn phase_color(text: &str) -> Option<Color> {
    match text {
        "failed" => Some(Color::Red),
        "paused" | "ended" => Some(Color::Yellow),
        "passed" | "promoting" | "promoted" => Some(Color::Green),
        _ => None,
    }
}

fn state_color(text: &str) -> Option<Color> {
    let has_any = |words: &[&str]| words.iter().any(|word| text.contains(word));
    if matches!(text, "out" | "expired" | "failing")
        || has_any(&["critical", "ejected", "out of reach", "not responding"])
    {
        Some(Color::Red)
    } else if has_any(&[
        "warning",
        "maintenance",
        "loading",
        "drain",
        "stopping",
        "held",
        "not serving",
        "not ready",
        "expiring",
        "renewing",
        "pending",
    ]) {
        Some(Color::Yellow)
    } else {
        matches!(text, "passing" | "ok" | "in" | "ready" | "valid").then_some(Color::Green)
    }
}
