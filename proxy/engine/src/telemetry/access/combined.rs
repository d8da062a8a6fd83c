//! Formats an access log line in the combined format of Apache and nginx.
//!
//! tagway's own fields follow as `name=value` pairs.

use std::fmt::{self, Display, Write as _};
use std::io::{self, Write};

use super::Entry;

const MONTHS: [&str; 12] = [
    "Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec",
];

pub(super) fn write(line: &mut Vec<u8>, entry: &Entry<'_>) -> io::Result<()> {
    let record = &entry.record;
    let client = record.client.map(|client| client.to_string());
    write!(
        line,
        "{} - - [{}] ",
        Escaped(client.as_deref()),
        date(&entry.time)
    )?;
    write!(
        line,
        "\"{} {}",
        Escaped(record.method),
        Escaped(record.path)
    )?;
    if record.query.is_some() {
        write!(line, "?{}", Escaped(record.query))?;
    }
    write!(
        line,
        " {}\" {} {}",
        record.protocol, record.status, record.bytes_out
    )?;
    for header in [&record.referer, &record.user_agent] {
        write!(line, " \"{}\"", Escaped(header.as_deref()))?;
    }
    let address = record.address.map(|address| address.to_string());
    for (name, text) in [
        ("host", Some(record.host)),
        ("listener", Some(record.listener)),
        ("route", record.route.as_deref()),
        ("service", record.service),
        ("pool", record.pool.as_deref()),
        ("instance", record.instance),
        ("address", address.as_deref()),
        ("request_id", record.request_id.as_deref()),
        ("trace_id", record.trace_id),
    ] {
        write!(line, " {name}=\"{}\"", Escaped(text))?;
    }
    write!(
        line,
        " bytes_in={} retries={}",
        record.bytes_in, record.retries
    )?;
    for (name, time) in [
        ("connect_ms", record.connect_ms),
        ("head_ms", record.head_ms),
        ("total_ms", Some(record.total_ms)),
    ] {
        match time {
            Some(time) => write!(line, " {name}={time}")?,
            None => write!(line, " {name}=-")?,
        }
    }
    if record.error.is_some() {
        write!(line, " error=\"{}\"", Escaped(record.error))?;
    }
    if let Some(cause) = record.cause {
        write!(line, " cause=\"{cause}\"")?;
    }
    if !record.retried.is_empty() {
        let attempts = record.retried.iter();
        let attempts: Vec<_> = attempts
            .map(|attempt| format!("{}: {}", attempt.instance, attempt.cause))
            .collect();
        write!(line, " retried=\"{}\"", Escaped(Some(&attempts.join(", "))))?;
    }
    Ok(())
}

/// Converts an RFC 3339 time in UTC to the combined format's date.
fn date(time: &str) -> String {
    let (year, day, clock) = (&time[..4], &time[8..10], &time[11..19]);
    let month = time[5..7]
        .parse()
        .map_or("", |month: usize| MONTHS[month - 1]);
    format!("{day}/{month}/{year}:{clock} +0000")
}

/// Displays text as nginx escapes it, so that it cannot end its quotes or its line, or control a
/// terminal. `None` is shown as `-`.
struct Escaped<'a>(Option<&'a str>);

impl Display for Escaped<'_> {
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
        let text = Escaped(Some("a \"\\\n\x1bé")).to_string();
        assert_eq!(text, r"a \x22\x5C\x0A\x1B\xC3\xA9");
    }
}
