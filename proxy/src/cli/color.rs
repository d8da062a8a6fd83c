//! The colors of table cells. A table shows them on a terminal only.

use comfy_table::{Cell, Color};

pub fn is_unwanted() -> bool {
    let variable = |name| std::env::var_os(name).unwrap_or_default();
    !variable("NO_COLOR").is_empty() || variable("TERM") == "dumb"
}

/// The column's heading says what the text is, so that every table colors it alike.
pub fn cell(column: &str, text: &str) -> Cell {
    let color = match column {
        "POOL" => text.rsplit('/').next().and_then(pool),
        "HEALTH" | "STATE" => state(text),
        "PHASE" => phase(text),
        "KIND" => Some(Color::Red),
        "SERVING" if text.starts_with("0 ") => Some(Color::Red),
        "GOES TO" if matches!(text, "nothing" | "shut") => Some(Color::Red),
        _ => None,
    };
    match color {
        Some(color) => Cell::new(text).fg(color),
        None => Cell::new(text),
    }
}

fn pool(name: &str) -> Option<Color> {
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

fn phase(text: &str) -> Option<Color> {
    match text {
        "failed" => Some(Color::Red),
        "paused" | "ended" => Some(Color::Yellow),
        "passed" | "promoting" | "promoted" => Some(Color::Green),
        _ => None,
    }
}

fn state(text: &str) -> Option<Color> {
    let has_any = |words: &[&str]| words.iter().any(|word| text.contains(word));
    if text == "out" || has_any(&["critical", "ejected", "out of reach"]) {
        Some(Color::Red)
    } else if has_any(&[
        "warning",
        "maintenance",
        "loading",
        "drain",
        "stopping",
        "held",
        "not serving",
    ]) {
        Some(Color::Yellow)
    } else {
        matches!(text, "passing" | "ok" | "in").then_some(Color::Green)
    }
}
