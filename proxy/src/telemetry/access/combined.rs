//! The combined format of Apache and nginx, followed by tagway's own fields.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use super::Entry;

const MONTHS: [&str; 12] = [
    "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec",
];

pub(super) fn write(line: &mut Vec<u8>, entry: &Entry<'_>) -> io::Result<()> {
    let visit = &entry.visit;
    write!(line, "{} - - [{}] ", entry.client, date(&entry.time))?;
    write!(line, "\"{} {}", Text(visit.method), Text(visit.path))?;
    if visit.query.is_some() {
        write!(line, "?{}", Text(visit.query))?;
    }
    write!(
        line,
        " {}\" {} {}",
        visit.protocol, visit.status, visit.bytes_out
    )?;
    for header in [&visit.referer, &visit.user_agent] {
        write!(line, " \"{}\"", Text(header.as_deref()))?;
    }
    let address = entry.address.map(|address| address.to_string());
    for (name, text) in [
        ("host", Some(visit.host)),
        ("listener", Some(visit.listener)),
        ("route", entry.route.as_deref()),
        ("service", entry.service),
        ("pool", entry.pool.as_deref()),
        ("instance", entry.instance),
        ("address", address.as_deref()),
        ("request_id", visit.request_id.as_deref()),
        ("trace_id", visit.trace_id),
    ] {
        write!(line, " {name}=\"{}\"", Text(text))?;
    }
    write!(
        line,
        " bytes_in={} retries={}",
        visit.bytes_in, entry.retries
    )?;
    for (name, time) in [
        ("connect_ms", entry.connect_ms),
        ("head_ms", entry.head_ms),
        ("total_ms", Some(entry.total_ms)),
    ] {
        match time {
            Some(time) => write!(line, " {name}={time}")?,
            None => write!(line, " {name}=-")?,
        }
    }
    Ok(())
}

/// From RFC 3339 in UTC.
fn date(time: &str) -> String {
    let (year, day, clock) = (&time[..4], &time[8..10], &time[11..19]);
    let month = time[5..7]
        .parse()
        .map_or("", |month: usize| MONTHS[month - 1]);
    format!("{day}/{month}/{year}:{clock} +0000")
}

/// Text that can neither end its quotes or its line, nor steer a terminal.
struct Text<'a>(Option<&'a str>);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0
            .unwrap_or("-")
            .bytes()
            .try_for_each(|byte| match byte {
                b'"' | b'\\' | ..b' ' | 0x7f.. => write!(f, "\\x{byte:02X}"),
                plain => f.write_char(plain.into()),
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_and_text_are_written_as_nginx_writes_them() {
        assert_eq!(
            date("2026-12-05T01:02:03.456Z"),
            "05/Dec/2026:01:02:03 +0000"
        );
        let text = Text(Some("a \"\\\n\x1bé")).to_string();
        assert_eq!(text, r"a \x22\x5C\x0A\x1B\xC3\xA9");
    }
}
