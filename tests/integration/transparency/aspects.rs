//! Splits what the instance and the client saw into aspects: named values that can be compared one
//! by one.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::message::{Fields, Message};

/// Besides the names below there are `request header NAME`, `request trailer NAME`, `request body`
/// and `request syntax`, and the same for `reply`. Later exchanges add a number, as in `status #2`.
pub type Aspects = BTreeMap<String, String>;

/// How many requests reached the instance whole.
pub const REQUESTS: &str = "requests";
pub const METHOD: &str = "method";
pub const TARGET: &str = "target";
pub const HOST: &str = "request header host";
/// How many final replies reached the client.
pub const REPLIES: &str = "replies";
pub const INTERIM: &str = "interim replies";
pub const STATUS: &str = "status";
pub const REPLY_BODY: &str = "reply body";
/// The final state of the client's connection: `KEPT`, `CLOSED`, or a fault.
pub const CONNECTION: &str = "connection";
pub const HUNG: &str = "hung";

pub const KEPT: &str = "kept";
pub const CLOSED: &str = "closed";
/// The value of an aspect that is not there, such as a header that was removed.
pub const ABSENT: &str = "(absent)";

/// Headers that each proxy adds in its own way, and the labels that this test adds.
const NOT_COMPARED: &[&str] = &[
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-port",
    "x-forwarded-proto",
    "x-forwarded-server",
    "x-real-ip",
    "x-request-id",
    "x-row",
    "x-through",
    // Each hop may handle `Expect` itself. The client only has to get its 100.
    "expect",
    // The framing decides whether this header is needed.
    "trailer",
];

const LONGEST_SHOWN: usize = 80;

#[derive(Default)]
pub struct Seen {
    pub requests: Vec<Message>,
    /// The interim and final responses, in order.
    pub replies: Vec<Message>,
    pub connection: Option<&'static str>,
    pub hung: bool,
}

impl Seen {
    pub fn aspects(&self) -> Aspects {
        let mut all = Aspects::new();
        all.insert(REQUESTS.into(), self.requests.len().to_string());
        for (index, request) in self.requests.iter().enumerate() {
            let mut aspects = of_message("request", request);
            aspects.insert(METHOD.into(), show(request.word(0)));
            aspects.insert(TARGET.into(), show(request.word(1)));
            all.extend(numbered(index, aspects));
        }

        let (mut finals, mut interim) = (0, Vec::new());
        for reply in &self.replies {
            if reply.is_interim() {
                let link = reply.header("link").map(|link| format!(" {}", show(link)));
                interim.push(format!("{}{}", reply.status(), link.unwrap_or_default()));
                continue;
            }
            let mut aspects = of_message("reply", reply);
            aspects.insert(STATUS.into(), reply.status().to_string());
            if !interim.is_empty() {
                aspects.insert(INTERIM.into(), std::mem::take(&mut interim).join(", "));
            }
            all.extend(numbered(finals, aspects));
            finals += 1;
        }
        all.insert(REPLIES.into(), finals.to_string());

        all.extend(self.connection.map(|it| (CONNECTION.into(), it.into())));
        all.extend(self.hung.then(|| (HUNG.into(), "yes".into())));
        all
    }
}

pub fn value<'a>(aspects: &'a Aspects, name: &str) -> &'a str {
    aspects.get(name).map_or(ABSENT, String::as_str)
}

fn numbered(index: usize, aspects: Aspects) -> impl Iterator<Item = (String, String)> {
    aspects.into_iter().map(move |(name, value)| match index {
        0 => (name, value),
        _ => (format!("{name} #{}", index + 1), value),
    })
}

fn of_message(kind: &str, message: &Message) -> Aspects {
    let mut aspects = Aspects::new();
    for (name, value) in joined(&end_to_end(message)) {
        aspects.insert(format!("{kind} header {name}"), show(&value));
    }
    for (name, value) in joined(&message.trailers) {
        aspects.insert(format!("{kind} trailer {name}"), show(&value));
    }
    if message.is_cut_short {
        // Timing decides how much of a cut body arrives.
        aspects.insert(format!("{kind} body"), "(cut short)".into());
    } else if !message.body.is_empty() {
        aspects.insert(format!("{kind} body"), show(&message.body));
    }
    if !message.flaws.is_empty() {
        let flaws = Vec::from_iter(message.flaws.iter().copied());
        aspects.insert(format!("{kind} syntax"), flaws.join(", "));
    }
    aspects
}

/// The headers, less what only frames the message or manages one hop's connection.
fn end_to_end(message: &Message) -> Fields {
    let mut fields = Fields::new();
    for (name, value) in &message.headers {
        match name.as_str() {
            "content-length" => {}
            "connection" if message.lists(name, "upgrade") => {
                fields.push((name.clone(), "upgrade".into()));
            }
            "connection" => {}
            "transfer-encoding" if value.eq_ignore_ascii_case(b"chunked") => {}
            _ if NOT_COMPARED.contains(&name.as_str()) => {}
            _ => fields.push((name.clone(), value.clone())),
        }
    }
    if let Some(length) = message.length().filter(|_| !message.is_chunked()) {
        fields.push(("content-length".into(), length.to_string().into()));
    }
    fields
}

/// Keeps the order of the lines that share a name, and where each ended.
fn joined(fields: &Fields) -> BTreeMap<&str, Vec<u8>> {
    let mut lines = BTreeMap::<&str, Vec<&[u8]>>::new();
    for (name, value) in fields {
        lines.entry(name).or_default().push(value);
    }
    let mut joined = BTreeMap::new();
    for (name, values) in lines {
        // HTTP/2 may split cookies, so one line and several mean the same.
        let separator = if name == "cookie" { "; " } else { " | " };
        joined.insert(name, values.join(separator.as_bytes()));
    }
    joined
}

fn show(bytes: &[u8]) -> String {
    if bytes.len() <= LONGEST_SHOWN {
        return bytes.escape_ascii().to_string();
    }
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    let (start, length) = (bytes[..20].escape_ascii(), bytes.len());
    format!("{start}... ({length} bytes, hash {:x})", hasher.finish())
}
