//! The source of a Fabio route, which is what it matches: `[HOST[:PORT]][/PATH]`, or `:PORT`.
//!
//! The `target` module turns a source into a matcher. Fabio's order of precedence is encoded in one
//! number, the rule's priority.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::{PathMatcher, glob};
use crate::dialect::budget::PatternCompiler;
use crate::route::port_of;
use crate::tags::MAX_TAG_LEN;
use crate::{
    Address, Dialect, HostPattern, Matcher, Ranked, Rule, Text, normalize_path, upper_case_escapes,
};

/// Exceeds the length of any host or path, so that each part of a priority outweighs the next.
const PRIORITY_RADIX: usize = 10_000;
/// The prefix of a sharing group that marks a route as Fabio's.
pub(crate) const GROUP_PREFIX: &str = "fabio ";

/// The host and path that a Fabio route matches.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Source {
    /// The host in lower case, with its port.
    host: String,
    path: String,
}

/// Expands `$DC`. As in Fabio, other variables expand to nothing, and a source with no `/` is not
/// expanded.
pub(super) fn expand(source: &str, datacenter: &str) -> String {
    if !source.contains('/') {
        return source.to_owned();
    }
    let mut pieces = source.split('$');
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let end = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let braced = piece.strip_prefix('{').and_then(|p| p.split_once('}'));
        let (name, rest) = braced.unwrap_or(piece.split_at(end.unwrap_or(piece.len())));
        expanded.push_str(match name {
            "DC" => datacenter,
            "" => "$",
            _ => "",
        });
        expanded.push_str(rest);
    }
    expanded
}

impl Source {
    pub fn parse(text: &str) -> Self {
        let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
        let implied = path.is_empty() && !host.is_empty();
        Self {
            host: host.to_lowercase(),
            path: if implied { "/" } else { path }.to_owned(),
        }
    }

    /// Guesses what an invalid source was meant to be, by dropping its scheme and cutting the host
    /// and the path at their first suspect character.
    pub fn best_guess(&self) -> Self {
        let text = format!("{}{}", self.host, self.path);
        let text = text.split_once("://").map_or(&*text, |(_, rest)| rest);
        let Self { host, path } = Self::parse(text);
        let host = host.split([',', ';']).next().unwrap_or_default();
        let path = path.split(['%', '[', '{', '\\']).next().unwrap_or_default();
        Self::parse(&format!("{host}{path}"))
    }

    /// The sharing group of all targets with this source. Commands select routes by it.
    pub fn group(&self) -> String {
        format!("{GROUP_PREFIX}{self}")
    }

    pub fn port(&self) -> Option<u16> {
        port_of(&self.host)
    }

    /// The host without its port.
    fn name(&self) -> &str {
        let split = self.port().and(self.host.rsplit_once(':'));
        split.map_or(&self.host, |(name, _)| name)
    }

    /// Whether the source is a bare `:PORT`.
    pub fn is_port(&self) -> bool {
        self.port().is_some() && self.name().is_empty() && self.path == "/"
    }

    /// Whether the source is `IP:PORT`, which with `proto=tcp` stands for a listener.
    pub fn is_socket(&self) -> bool {
        let address = Address::new(self.name(), 0);
        self.port().is_some() && address.host().parse::<IpAddr>().is_ok()
    }

    pub fn tcp_matcher(&self) -> Result<Matcher, String> {
        if self.path != "/" {
            return Err("write :PORT or HOST/ with proto=tcp, and no path".into());
        }
        Ok(Matcher {
            host: HostPattern::parse(if self.is_socket() { "" } else { self.name() })?,
            tcp: true,
            ..Matcher::default()
        })
    }

    /// Builds the matcher of an HTTP route. Requests that match `unless` are left to other routes.
    pub fn http_matcher(
        &self,
        paths: PathMatcher,
        grpc: bool,
        unless: Option<Rule>,
        patterns: &PatternCompiler<'_>,
    ) -> Result<Matcher, String> {
        self.check()?;
        let mut parts = match self.host.as_str() {
            "" => Vec::new(),
            host if grpc => vec![Rule::Header("dsthost".into(), host_text(host, patterns)?)],
            _ => self.host_rules(patterns)?,
        };
        parts.push(Rule::Path(self.path_text(paths, patterns)?));
        // The longer rule is the greater, so a redirect is tried before the same source's instances.
        parts.extend(unless.map(|rule| Rule::Not(Box::new(rule))));
        self.matcher(parts, paths, grpc)
    }

    /// Builds a matcher that needs no regular expression, and matches at least what this source
    /// does.
    pub fn plain_matcher(&self, paths: PathMatcher, grpc: bool) -> Result<Matcher, String> {
        self.check()?;
        let (name, path) = (self.name().trim_end_matches('.'), self.normal_path()?);
        let before_glob = |text: &str| {
            text.split(glob::METACHARACTERS)
                .next()
                .unwrap_or_default()
                .to_owned()
        };
        let mut parts = vec![Rule::Path(match paths {
            PathMatcher::Prefix => Text::StartsWith(path),
            PathMatcher::IPrefix => Text::StartsWithAnyCase(path),
            PathMatcher::Glob => Text::StartsWith(before_glob(&path)),
        })];
        match self.literal_end() {
            _ if name.is_empty() => {}
            end if grpc => {
                let end = Text::EndsWith(end.unwrap_or(&self.host).to_owned());
                parts.push(Rule::Header("dsthost".into(), end));
            }
            Some(end) => parts.push(Rule::host_between(
                &before_glob(name),
                end.trim_end_matches('.'),
            )),
            None => parts.push(Rule::Host(Text::Is(name.to_owned()))),
        }
        let mut matcher = self.matcher(parts, paths, grpc)?;
        if let Some(ranked) = &mut matcher.ranked {
            Arc::make_mut(ranked).is_partial = paths == PathMatcher::Glob && is_glob(&self.path);
        }
        Ok(matcher)
    }

    fn matcher(&self, parts: Vec<Rule>, paths: PathMatcher, grpc: bool) -> Result<Matcher, String> {
        let ranked = Ranked {
            dialect: Dialect::Fabio,
            priority: self.priority(paths),
            text: self.to_string(),
            rule: Rule::All(parts),
            is_partial: false,
            router: Default::default(),
        };
        let mut matcher = ranked.matchers().pop().ok_or("no host can match")?;
        let domain = self.literal_end().and_then(|end| end.split_once('.'));
        if !grpc && let Some((_, domain)) = domain {
            matcher.host = HostPattern::parse(&format!("*.{domain}")).unwrap_or_default();
        }
        Ok(matcher)
    }

    fn check(&self) -> Result<(), String> {
        if self.host.len() + self.path.len() > MAX_TAG_LEN {
            return Err(format!("a source may be at most {MAX_TAG_LEN} bytes long"));
        }
        if self.host.ends_with(':') && self.path.starts_with("//") {
            return Err("write the source without its scheme, as HOST/PATH".into());
        }
        if self.path.is_empty() || (self.name().is_empty() && self.port().is_some()) {
            return Err("write the source as HOST/PATH, /PATH or :PORT".into());
        }
        match self.literal_end() {
            None if HostPattern::parse(self.name()).is_err() => {
                Err("the host is neither an ASCII name nor a glob".into())
            }
            _ => Ok(()),
        }
    }

    /// The literal text after the last wildcard, if the host is a glob.
    fn literal_end(&self) -> Option<&str> {
        let name = self.name();
        if !is_glob(name) {
            return None;
        }
        name.rsplit_once(glob::METACHARACTERS).map(|(_, end)| end)
    }

    fn host_rules(&self, patterns: &PatternCompiler<'_>) -> Result<Vec<Rule>, String> {
        let name = self.name().trim_end_matches('.');
        let bare = Rule::Authority(host_text(name, patterns)?);
        let authority = match self.port() {
            None => bare,
            Some(port) => {
                let spelled = Rule::Authority(host_text(&format!("{name}:{port}"), patterns)?);
                let implied = |scheme| Rule::All(vec![scheme, bare]);
                match port {
                    80 => Rule::Any(vec![implied(Rule::Not(Box::new(Rule::Https))), spelled]),
                    443 => Rule::Any(vec![implied(Rule::Https), spelled]),
                    _ => spelled,
                }
            }
        };
        let exact = (!is_glob(name)).then(|| Rule::Host(Text::Is(name.to_owned())));
        Ok(exact.into_iter().chain([authority]).collect())
    }

    /// The path, normalized and percent-encoded as a request's path is.
    fn normal_path(&self) -> Result<String, String> {
        // Fabio compares decoded paths, and requests carry these bytes as escapes.
        let escape = |byte: u8| {
            if byte.is_ascii_graphic() {
                char::from(byte).to_string()
            } else {
                format!("%{byte:02X}")
            }
        };
        // A prefix may end inside a segment: `/.` stands for `/.well-known`, not for `/`.
        let open_ended: String = self.path.bytes().chain([b'x']).map(escape).collect();
        let normal = normalize_path(&open_ended, true).map_err(|cause| cause.to_string())?;
        Ok(upper_case_escapes(normal.strip_suffix('x').unwrap_or(&normal)).into_owned())
    }

    fn path_text(
        &self,
        paths: PathMatcher,
        patterns: &PatternCompiler<'_>,
    ) -> Result<Text, String> {
        let path = self.normal_path()?;
        match paths {
            PathMatcher::Prefix => Ok(Text::StartsWith(path)),
            PathMatcher::Glob => glob::compile(&path, patterns).map(Text::Matches),
            // The path is ASCII, since every other byte is escaped.
            PathMatcher::IPrefix => Ok(Text::StartsWithAnyCase(path)),
        }
    }

    /// Encodes Fabio's precedence. An exact host comes first, then the glob with the longest
    /// literal end. Among equal hosts, one with a port comes first, and then the longest path.
    fn priority(&self, paths: PathMatcher) -> i64 {
        let host = match self.literal_end() {
            _ if self.host.is_empty() => 0,
            Some(end) => end.len() * PRIORITY_RADIX + self.name().len(),
            None => PRIORITY_RADIX * PRIORITY_RADIX,
        };
        // Path globs are ordered by their text, which breaks a tie of priorities.
        let path = match paths {
            PathMatcher::Glob => 0,
            _ => self.path.len(),
        };
        (host as i64 * 2 + i64::from(self.port().is_some())) * PRIORITY_RADIX as i64 + path as i64
    }
}

/// Whether `host` is a glob. The brackets of an IPv6 address do not make it one.
fn is_glob(host: &str) -> bool {
    host.contains(glob::METACHARACTERS)
        && !(host.starts_with('[') && HostPattern::parse(host).is_ok())
}

fn host_text(host: &str, patterns: &PatternCompiler<'_>) -> Result<Text, String> {
    if is_glob(host) {
        glob::compile(host, patterns).map(Text::Matches)
    } else {
        Ok(Text::Is(host.to_owned()))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = if self.is_port() { "" } else { &self.path };
        write!(f, "{}{path}", self.host)
    }
}
