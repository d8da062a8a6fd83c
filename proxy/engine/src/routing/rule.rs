//! Evaluates a [`Rule`] against a request.
//!
//! Rules are the boolean expressions that Fabio's and Traefik's routes are translated into.

use tagway_config::{Rule, upper_case_escapes};
use tagway_wire::name;

use super::Request;

impl Request<'_> {
    pub(super) fn meets(&self, rule: &Rule) -> bool {
        match rule {
            Rule::All(parts) => parts.iter().all(|part| self.meets(part)),
            Rule::Any(parts) => parts.iter().any(|part| self.meets(part)),
            Rule::Not(part) => !self.meets(part),
            Rule::Host(text) => text.accepts(self.host),
            Rule::Authority(text) => match self.non_default_port() {
                Some(port) => text.accepts(&format!("{}:{port}", self.host)),
                None => text.accepts(self.host),
            },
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
                .any(|(key, value)| key == *name && text.accepts(&value)),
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
