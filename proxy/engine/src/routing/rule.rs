//! Evaluates a [`Rule`] against a request.
//!
//! Rules are the boolean expressions that Fabio's and Traefik's routes are translated into.

use tagway_config::{Dialect, Ranked, Rule, Text, upper_case_escapes};
use tagway_wire::name;

use super::Request;

/// The characters whose escapes Traefik keeps in a path: `%` and those that RFC 3986 reserves.
const RESERVED: &[u8] = b"%:/?#[]@!$&'()*+,;=";

/// The ways in which a route's own proxy reads a request differently from tagway.
#[derive(Clone, Copy, Default)]
struct Reading {
    /// Whether patterns see the decoded path.
    decodes_path: bool,
    tests_first_value: bool,
}

impl Request<'_> {
    /// Whether the request meets a route's rule, as the route's own proxy reads it.
    pub(super) fn meets_ranked(&self, ranked: &Ranked) -> bool {
        let reading = Reading {
            decodes_path: ranked.dialect == Dialect::Traefik,
            tests_first_value: ranked.router.tests_first_value,
        };
        self.evaluate(&ranked.rule, reading)
    }

    /// Whether the request meets a part of a rule.
    pub(super) fn meets(&self, rule: &Rule) -> bool {
        self.evaluate(rule, Reading::default())
    }

    fn evaluate(&self, rule: &Rule, reading: Reading) -> bool {
        match rule {
            Rule::All(parts) => parts.iter().all(|part| self.evaluate(part, reading)),
            Rule::Any(parts) => parts.iter().any(|part| self.evaluate(part, reading)),
            Rule::Not(part) => !self.evaluate(part, reading),
            Rule::Host(text) => text.accepts(self.host),
            Rule::Authority(text) => match self.non_default_port() {
                Some(port) => text.accepts(&format!("{}:{port}", self.host)),
                None => text.accepts(self.host),
            },
            Rule::Path(text @ Text::Matches(_))
                if reading.decodes_path && self.path.contains('%') =>
            {
                text.accepts(&decoded_path(&upper_case_escapes(self.path)))
            }
            Rule::Path(text) => text.accepts(&upper_case_escapes(self.path)),
            Rule::Method(method) => self.method == method.as_str(),
            Rule::Header(name, text) => self
                .headers
                .search(name)
                .any(|value| text.accepts(&String::from_utf8_lossy(value))),
            // Some servers treat `;` as `&`, or end the query at a `#`. Splitting on both keeps a
            // guard from depending on the server.
            Rule::Query(name, text) => self
                .query
                .split(|byte| matches!(byte, b';' | b'#'))
                .flat_map(form_urlencoded::parse)
                .filter(|(key, _)| key == name)
                .take(if reading.tests_first_value {
                    1
                } else {
                    usize::MAX
                })
                .any(|(_, value)| text.accepts(&value)),
            Rule::Client(networks) => networks.contains(self.client),
            Rule::Https => self.https,
        }
    }

    /// The port in `Host`, unless it is the default for the scheme.
    fn non_default_port(&self) -> Option<u16> {
        let (_, port) = self.headers.get_str(name::HOST)?.rsplit_once(':')?;
        let usual = if self.https { 443 } else { 80 };
        port.parse().ok().filter(|port| *port != usual)
    }
}

/// Decodes a path as Traefik does for its rules. A line feed stays escaped, since `.*` would stop
/// at it and so let the request past a guarded route.
fn decoded_path(path: &str) -> String {
    let mut pieces = path.split('%');
    let mut decoded = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let byte = piece
            .get(..2)
            .and_then(|hex| u8::from_str_radix(hex, 16).ok());
        match byte.filter(|byte| *byte != b'\n' && !RESERVED.contains(byte)) {
            Some(byte) => {
                decoded.push(byte);
                decoded.extend(&piece.as_bytes()[2..]);
            }
            None => {
                decoded.push(b'%');
                decoded.extend(piece.as_bytes());
            }
        }
    }
    String::from_utf8_lossy(&decoded).into_owned()
}
