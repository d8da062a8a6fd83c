//! Finds a response's media type from its first bytes, on routes with a `content_type` filter.
//!
//! The signatures are those of the WHATWG's MIME Sniffing standard.

use http::{Method, StatusCode};
use tagway_wire::{BodyLength, ResponseHead, name};

/// Only this many bytes are looked at.
const SNIFFED_LEN: usize = 512;
const HTML_TAGS: [&str; 17] = [
    "!DOCTYPE HTML",
    "HTML",
    "HEAD",
    "SCRIPT",
    "IFRAME",
    "H1",
    "DIV",
    "FONT",
    "TABLE",
    "A",
    "STYLE",
    "TITLE",
    "B",
    "BODY",
    "BR",
    "P",
    "!--",
];
/// The first bytes of each type. A `?` stands for any byte.
const SIGNATURES: &[(&[u8], &str)] = &[
    (b"%PDF-", "application/pdf"),
    (b"%!PS-Adobe-", "application/postscript"),
    (b"\xFE\xFF??", "text/plain; charset=utf-16be"),
    (b"\xFF\xFE??", "text/plain; charset=utf-16le"),
    (b"\xEF\xBB\xBF?", "text/plain; charset=utf-8"),
    (b"\0\0\x01\0", "image/x-icon"),
    (b"\0\0\x02\0", "image/x-icon"),
    (b"BM", "image/bmp"),
    (b"GIF87a", "image/gif"),
    (b"GIF89a", "image/gif"),
    (b"RIFF????WEBPVP", "image/webp"),
    (b"\x89PNG\r\n\x1A\n", "image/png"),
    (b"\xFF\xD8\xFF", "image/jpeg"),
    (b"FORM????AIFF", "audio/aiff"),
    (b"ID3", "audio/mpeg"),
    (b"OggS\0", "application/ogg"),
    (b"MThd\0\0\0\x06", "audio/midi"),
    (b"RIFF????AVI ", "video/avi"),
    (b"RIFF????WAVE", "audio/wave"),
    (b"????ftypmp4", "video/mp4"),
    (b"????ftypisom", "video/mp4"),
    (b"\x1A\x45\xDF\xA3", "video/webm"),
    (b"\0\x01\0\0", "font/ttf"),
    (b"OTTO", "font/otf"),
    (b"ttcf", "font/collection"),
    (b"wOFF", "font/woff"),
    (b"wOF2", "font/woff2"),
    (b"\x1F\x8B\x08", "application/x-gzip"),
    (b"PK\x03\x04", "application/zip"),
    (b"Rar!\x1A\x07", "application/x-rar-compressed"),
    (b"\0asm", "application/wasm"),
];

/// Whether a response has no type, and has a body that can tell it.
pub fn lacks_type(method: &Method, response: &ResponseHead, length: BodyLength) -> bool {
    length != BodyLength::Empty
        && response.may_have_body(method)
        && response.status != StatusCode::SWITCHING_PROTOCOLS
        && !response.headers.contains(name::CONTENT_TYPE)
        && !response.headers.contains("Content-Encoding")
}

pub fn content_type(body: &[u8]) -> &'static str {
    let start = &body[..body.len().min(SNIFFED_LEN)];
    let markup = start.trim_ascii_start();
    if HTML_TAGS.iter().any(|tag| opens_with_tag(markup, tag)) {
        return "text/html; charset=utf-8";
    }
    if markup.starts_with(b"<?xml") {
        return "text/xml; charset=utf-8";
    }
    for &(signature, media_type) in SIGNATURES {
        let mut pairs = signature.iter().zip(start);
        if start.len() >= signature.len() && pairs.all(|(ours, byte)| *ours == b'?' || ours == byte)
        {
            return media_type;
        }
    }
    let is_binary = |byte: &u8| *byte < b' ' && !b"\t\n\x0C\r\x1B".contains(byte);
    if start.iter().any(is_binary) {
        return "application/octet-stream";
    }
    "text/plain; charset=utf-8"
}

fn opens_with_tag(markup: &[u8], tag: &str) -> bool {
    match markup.get(..tag.len() + 2) {
        Some([b'<', name @ .., b' ' | b'>']) => name.eq_ignore_ascii_case(tag.as_bytes()),
        _ => false,
    }
}
