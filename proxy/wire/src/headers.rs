//! A list of headers or trailers that keeps their order and letter case.
//!
//! All names and values live in one buffer, so parsing or copying a head takes two allocations
//! however many headers it has.

use std::fmt;
use std::ops::Range;

use crate::Error;
use crate::name::{self, Id, Name};

/// The most headers in one head. Each lookup scans them, so this bounds the work for a message.
pub const MAX_HEADERS: usize = 1000;
/// Spare room for the headers that a proxy adds, so that adding them does not reallocate.
const SPARE_BYTES: usize = 256;
const SPARE_FIELDS: usize = 8;

/// An ordered list of header fields. Lookups ignore the letter case of names.
#[derive(Default)]
pub struct Headers {
    /// The text that the fields point into. An edit appends to it.
    pub(crate) text: Vec<u8>,
    pub(crate) fields: Vec<Field>,
    /// The `Id` bits of the fields. Most lookups of absent headers end here, without a scan.
    present: u32,
}

/// One header line, as positions in the text.
#[derive(Clone, Copy)]
pub(crate) struct Field {
    pub name: Span,
    pub value: Span,
    pub id: Id,
}

/// A range of the text.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    start: u32,
    end: u32,
}

impl Span {
    pub fn new(start: usize, length: usize) -> Self {
        Self {
            start: start as u32,
            end: (start + length) as u32,
        }
    }

    pub fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

impl Field {
    #[inline]
    fn name<'t>(&self, text: &'t [u8]) -> Name<'t> {
        Name {
            text: &text[self.name.range()],
            id: self.id,
        }
    }

    #[inline]
    fn is(&self, name: Name<'_>, text: &[u8]) -> bool {
        self.id == name.id && (name.is_well_known() || self.name(text) == name)
    }
}

impl Headers {
    /// Starts with a copy of `text`, and with room for `fields` that point into it.
    pub(crate) fn over(text: &[u8], fields: usize) -> Self {
        let mut headers = Self::with_capacity(text.len(), fields);
        headers.text.extend_from_slice(text);
        headers
    }

    pub(crate) fn with_capacity(bytes: usize, fields: usize) -> Self {
        Self {
            text: Vec::with_capacity(bytes + SPARE_BYTES),
            fields: Vec::with_capacity(fields + SPARE_FIELDS),
            present: 0,
        }
    }

    pub(crate) fn push(&mut self, field: Field) {
        self.present |= field.id.bit();
        self.fields.push(field);
    }

    pub fn len(&self) -> usize {
        self.fields.len()
    }

    pub fn is_empty(&self) -> bool {
        self.fields.is_empty()
    }

    /// The bytes that the headers take in memory, which is no less than on the wire.
    pub fn size(&self) -> usize {
        self.text.len() + self.fields.len() * size_of::<Field>()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Name<'_>, &[u8])> {
        let fields = self.fields.iter();
        fields.map(|field| (field.name(&self.text), &self.text[field.value.range()]))
    }

    #[inline]
    pub fn get_all<'n>(&self, name: impl Into<Name<'n>>) -> impl DoubleEndedIterator<Item = &[u8]> {
        let name = name.into();
        let may_be_present = self.present & name.id.bit() != 0;
        let fields = if may_be_present {
            &self.fields[..]
        } else {
            &[]
        };
        let named = fields
            .iter()
            .filter(move |field| field.is(name, &self.text));
        named.map(|field| &self.text[field.value.range()])
    }

    /// Like `get_all`, for a name that a user wrote and that may not be valid.
    pub fn search<'h>(&'h self, name: &'h str) -> impl Iterator<Item = &'h [u8]> {
        self.get_all(Name::new(name.as_bytes()))
    }

    /// The first value of this name.
    #[inline]
    pub fn get<'n>(&self, name: impl Into<Name<'n>>) -> Option<&[u8]> {
        self.get_all(name).next()
    }

    /// The first value of this name, if it is UTF-8.
    pub fn get_str<'n>(&self, name: impl Into<Name<'n>>) -> Option<&str> {
        std::str::from_utf8(self.get(name)?).ok()
    }

    #[inline]
    pub fn contains<'n>(&self, name: impl Into<Name<'n>>) -> bool {
        self.get(name).is_some()
    }

    /// The items of a comma-separated list, over all lines of this name. Empty items are left out.
    #[inline]
    pub fn list<'n>(&self, name: impl Into<Name<'n>>) -> impl Iterator<Item = &[u8]> {
        self.get_all(name)
            .flat_map(|line| line.split(|byte| *byte == b','))
            .map(<[u8]>::trim_ascii)
            .filter(|item| !item.is_empty())
    }

    /// Whether the list of this name has `item`, in any letter case.
    #[inline]
    pub fn lists<'n>(&self, name: impl Into<Name<'n>>, item: &str) -> bool {
        self.list(name)
            .any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
    }

    /// Adds a line. Control characters in `value` become spaces (RFC 9110, section 5.5).
    pub fn append<'n>(&mut self, name: impl Into<Name<'n>>, value: impl AsRef<[u8]>) {
        let field = self.store(name.into(), value.as_ref());
        self.push(field);
    }

    /// Replaces all lines of this name with one, which takes the place of the first.
    pub fn set<'n>(&mut self, name: impl Into<Name<'n>>, value: impl AsRef<[u8]>) {
        let name = name.into();
        if !self.contains(name) {
            return self.append(name, value);
        }
        let first = self.fields.iter().position(|it| it.is(name, &self.text));
        self.remove(name);
        let field = self.store(name, value.as_ref());
        self.present |= field.id.bit();
        self.fields.insert(first.unwrap_or_default(), field);
    }

    pub fn remove<'n>(&mut self, name: impl Into<Name<'n>>) {
        let name = name.into();
        if self.contains(name) {
            self.retain(|other| other != name);
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(Name<'_>) -> bool) {
        let mut present = 0;
        self.fields.retain(|field| {
            let is_kept = keep(field.name(&self.text));
            if is_kept {
                present |= field.id.bit();
            }
            is_kept
        });
        self.present = present;
    }

    /// Removes the headers that concern one connection only, with those that `Connection` names.
    /// `Host` and `Content-Length` stay even if named, since the message is routed and framed by them.
    pub fn remove_hop_by_hop(&mut self) {
        self.remove_hop_by_hop_except(|_| false);
    }

    /// Like `remove_hop_by_hop`, but the protected headers also stay when `Connection` names them.
    pub fn remove_hop_by_hop_except(&mut self, is_protected: impl Fn(Name<'_>) -> bool) {
        if self.present & name::HOP_BY_HOP == 0 {
            return;
        }
        let is_option = |item: &[u8]| {
            item.eq_ignore_ascii_case(b"keep-alive") || item.eq_ignore_ascii_case(b"close")
        };
        if self.list(name::CONNECTION).all(is_option) {
            return self.retain(|name| !name.is_hop_by_hop());
        }
        // Sort the names, so that a long list does not cost a scan for each header.
        let listed = self.list(name::CONNECTION);
        let mut named: Vec<_> = listed.map(<[u8]>::to_ascii_lowercase).collect();
        named.sort_unstable();
        self.retain(|name| {
            let is_named = named.binary_search(&name.text.to_ascii_lowercase()).is_ok();
            let is_vital = name == name::HOST || name == name::CONTENT_LENGTH || is_protected(name);
            is_vital || !(is_named || name.is_hop_by_hop())
        });
    }

    /// The stated length of the body. Repeats must agree (RFC 9110, section 8.6).
    pub fn content_length(&self) -> Result<Option<u64>, Error> {
        let lines = self.get_all(name::CONTENT_LENGTH);
        let mut length = None;
        for item in lines.flat_map(|line| line.split(|byte| *byte == b',')) {
            let stated = parse_decimal(item.trim_ascii()).ok_or(Error::ContentLength)?;
            if length.is_some_and(|earlier| earlier != stated) {
                return Err(Error::ContentLength);
            }
            length = Some(stated);
        }
        Ok(length)
    }

    /// Appends a line to the text, and returns the field that points to it.
    fn store(&mut self, name: Name<'_>, value: &[u8]) -> Field {
        let value = value.trim_ascii();
        let name_span = Span::new(self.text.len(), name.text.len());
        // Store a whole line, so that the encoder can copy it together with its neighbours.
        self.text.reserve(name.text.len() + value.len() + 4);
        self.text.extend_from_slice(name.text);
        self.text.extend_from_slice(b": ");
        let value_span = Span::new(self.text.len(), value.len());
        self.text.extend(value.iter().map(|&byte| match byte {
            0..=8 | 10..=31 | 127 => b' ',
            _ => byte,
        }));
        self.text.extend_from_slice(b"\r\n");
        Field {
            name: name_span,
            value: value_span,
            id: name.id,
        }
    }
}

/// Parses digits only. Other servers hold a length in a signed number, so the value must fit one.
fn parse_decimal(text: &[u8]) -> Option<u64> {
    let mut number = 0i64;
    for byte in text {
        let digit = char::from(*byte).to_digit(10)?;
        number = number.checked_mul(10)?.checked_add(digit.into())?;
    }
    (!text.is_empty()).then_some(number.cast_unsigned())
}

/// A copy is made to be edited, so it has room to grow.
impl Clone for Headers {
    fn clone(&self) -> Self {
        let mut copy = Self::over(&self.text, self.fields.len());
        copy.fields.extend_from_slice(&self.fields);
        copy.present = self.present;
        copy
    }
}

impl PartialEq for Headers {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

/// Shows the names only, since values may be secrets.
impl fmt::Debug for Headers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self
            .iter()
            .map(|(name, _)| String::from_utf8_lossy(name.text));
        f.debug_list().entries(names).finish()
    }
}

impl<'n, N: Into<Name<'n>>, V: AsRef<[u8]>> FromIterator<(N, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(lines: I) -> Self {
        let mut headers = Self::default();
        for (name, value) in lines {
            headers.append(name, value);
        }
        headers
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(headers: &Headers) -> Vec<String> {
        let line = |(name, value): (Name<'_>, &[u8])| [name.text, b"=", value].concat();
        let lines = headers.iter().map(line);
        lines.map(|line| String::from_utf8(line).unwrap()).collect()
    }

    #[test]
    fn set_replaces_every_line_in_the_place_of_the_first() {
        let mut headers = Headers::from_iter([("x-a", "1"), ("B", "2"), ("X-A", "3")]);
        headers.set("X-a", "4");
        headers.set(name::HOST, "h");
        assert_eq!(lines(&headers), ["X-a=4", "B=2", "Host=h"]);
        headers.remove("host");
        assert!(!headers.contains(name::HOST));
    }

    #[test]
    fn no_value_can_end_its_line() {
        let headers = Headers::from_iter([("A", "1\r\nB: 2\0\t3")]);
        assert_eq!(lines(&headers), ["A=1  B: 2 \t3"]);
    }

    #[test]
    fn connection_cannot_name_away_the_host_or_the_length() {
        let mut headers = Headers::from_iter([
            ("Connection", "close, X-HOP"),
            ("connection", "host,content-length"),
            ("x-hop", "1"),
            ("Keep-Alive", "timeout=1"),
            ("Host", "a"),
            ("Content-Length", "1"),
        ]);
        headers.remove_hop_by_hop();
        assert_eq!(lines(&headers), ["Host=a", "Content-Length=1"]);
    }

    #[test]
    fn a_length_is_digits_and_its_repeats_agree() {
        let length = |text| Headers::from_iter([(name::CONTENT_LENGTH, text)]).content_length();
        assert_eq!(length("007, 7"), Ok(Some(7)));
        for bad in [
            "",
            "+7",
            "-7",
            "0x7",
            "7 7",
            "7,",
            "7, 8",
            "9223372036854775808",
        ] {
            assert_eq!(length(bad), Err(Error::ContentLength), "{bad:?}");
        }
    }
}
