//! A request's head on its way to an instance.
//!
//! Most requests only gain a few lines. So the client's head is copied only if a line of its own
//! must change, and new lines are kept as the bytes that they will be on the wire.

use std::borrow::Cow;

use bytes::Bytes;
use http::HeaderValue;
use pingora_core::Result;
use pingora_http::RequestHeader;

const SEPARATOR: &[u8] = b": ";
const LINE_END: &[u8] = b"\r\n";
/// Enough for most heads, so that they are never moved.
const ROOM: usize = 1 << 10;

pub struct Draft<'r> {
    head: Cow<'r, RequestHeader>,
    /// Whole lines, whose names are not in `head`.
    added: Vec<u8>,
}

/// Text that cannot end its line.
pub trait Value {
    fn write_to(&self, line: &mut Vec<u8>);
}

impl Value for HeaderValue {
    fn write_to(&self, line: &mut Vec<u8>) {
        line.extend_from_slice(self.as_bytes());
    }
}

impl Value for u16 {
    fn write_to(&self, line: &mut Vec<u8>) {
        line.extend_from_slice(itoa::Buffer::new().format(*self).as_bytes());
    }
}

/// `Display` takes ten times as long for the common kind.
impl Value for std::net::IpAddr {
    fn write_to(&self, line: &mut Vec<u8>) {
        let Self::V4(address) = self else {
            return line.extend_from_slice(self.to_string().as_bytes());
        };
        for octet in address.octets() {
            u16::from(octet).write_to(line);
            line.push(b'.');
        }
        line.pop();
    }
}

impl<'r> Draft<'r> {
    pub fn of(head: &'r RequestHeader) -> Self {
        Self {
            head: Cow::Borrowed(head),
            added: Vec::with_capacity(ROOM / 2),
        }
    }

    /// For those who hold a copy of their own.
    pub fn apply(
        head: &mut RequestHeader,
        change: impl FnOnce(&mut Draft) -> Result<()>,
    ) -> Result<()> {
        let mut draft = Draft::of(head);
        change(&mut draft)?;
        draft.whole()?;
        *head = draft.head.into_owned();
        Ok(())
    }

    /// Without the lines that were added.
    pub fn head(&self) -> &RequestHeader {
        &self.head
    }

    /// For a change that concerns none of the lines that were added.
    pub fn edit(&mut self) -> &mut RequestHeader {
        self.head.to_mut()
    }

    pub fn is_edited(&self) -> bool {
        matches!(self.head, Cow::Owned(_))
    }

    /// For any change at all.
    pub fn whole(&mut self) -> Result<&mut RequestHeader> {
        let (head, added) = (
            self.head.to_mut(),
            Bytes::from(std::mem::take(&mut self.added)),
        );
        for line in added.split_inclusive(|byte| *byte == b'\n') {
            let colon = line
                .iter()
                .position(|byte| *byte == b':')
                .unwrap_or_default();
            let value = &line[colon + SEPARATOR.len()..line.len() - LINE_END.len()];
            head.append_header(added.slice_ref(&line[..colon]), value)?;
        }
        Ok(head)
    }

    /// Of the lines in `head`. With few, comparing lengths costs less than a hash.
    pub fn has(&self, name: &str) -> bool {
        (self.head.headers.keys()).any(|key| key.as_str().eq_ignore_ascii_case(name))
    }

    /// Replaces the lines of this name in `head`, or adds one. Call it once for a name.
    pub fn set(&mut self, name: &'static str, value: &impl Value) -> Result<()> {
        if self.has(name) {
            let mut text = Vec::new();
            value.write_to(&mut text);
            return self.edit().insert_header(name, text);
        }
        let start = self.added.len();
        self.added.extend_from_slice(name.as_bytes());
        // As Pingora writes the names of a head that came by HTTP/2.
        if !self.head.has_case() {
            self.added[start..].make_ascii_lowercase();
        }
        self.added.extend_from_slice(SEPARATOR);
        value.write_to(&mut self.added);
        self.added.extend_from_slice(LINE_END);
        Ok(())
    }

    pub fn set_if_absent(&mut self, name: &'static str, value: &impl Value) -> Result<()> {
        match self.has(name) {
            true => Ok(()),
            false => self.set(name, value),
        }
    }

    /// The request in HTTP/1.1. `body` must be as long as the head says.
    pub fn to_wire(&self, body: &[u8]) -> Vec<u8> {
        let target = self.head.uri.path_and_query().map_or("/", |it| it.as_str());
        let mut wire = Vec::with_capacity(ROOM + body.len());
        for part in [self.head.method.as_str(), " ", target, " HTTP/1.1\r\n"] {
            wire.extend_from_slice(part.as_bytes());
        }
        self.head.header_to_h1_wire(&mut wire);
        for part in [&self.added, LINE_END, body] {
            wire.extend_from_slice(part);
        }
        wire
    }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use pingora_core::protocols::http::v1::client::http_req_header_to_wire;

    use super::*;

    fn head() -> RequestHeader {
        let mut head = RequestHeader::build("GET", b"/a?b", None).unwrap();
        head.insert_header("hOst", "a.com").unwrap();
        head
    }

    fn describe(draft: &mut Draft) -> Result<()> {
        draft.set("X-Port", &8080)?;
        draft.set("X-Empty", &HeaderValue::from_static(""))?;
        draft.set("X-V4", &IpAddr::from([10, 0, 200, 1]))?;
        draft.set("X-V6", &IpAddr::from([0, 0, 0, 0, 0, 0, 0, 1u16]))
    }

    #[test]
    fn added_lines_need_no_copy_and_are_what_pingora_would_write() {
        let (original, mut copy) = (head(), head());
        let mut draft = Draft::of(&original);
        describe(&mut draft).unwrap();
        assert!(!draft.is_edited());
        let expected = "GET /a?b HTTP/1.1\r\nhOst: a.com\r\nX-Port: 8080\r\nX-Empty: \r\n\
            X-V4: 10.0.200.1\r\nX-V6: ::1\r\n\r\n";
        assert_eq!(draft.to_wire(b""), expected.as_bytes());
        Draft::apply(&mut copy, describe).unwrap();
        assert_eq!(http_req_header_to_wire(&copy).unwrap(), expected);
    }

    #[test]
    fn a_line_that_is_there_is_replaced_in_a_copy() {
        let original = head();
        let mut draft = Draft::of(&original);
        draft.set_if_absent("Host", &1).unwrap();
        assert!(!draft.is_edited());
        draft.set("Host", &2).unwrap();
        assert_eq!(
            draft.to_wire(b"x"),
            b"GET /a?b HTTP/1.1\r\nHost: 2\r\n\r\nx"
        );
        assert_eq!(original.headers["host"], "a.com");
    }
}
