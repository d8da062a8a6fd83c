//! The `[traefik]` table, which stands in for Traefik's static configuration.
//!
//! This module includes the small part of Go's template language that `default_rule` needs.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::constraints::Constraints;
use super::entry_point::{self, EntryPoint};
use super::files::FileSection;
use super::labels::{Labels, normalize};
use super::reader::SectionKind;
use super::rule::Syntax;
use super::transport::Transport;

/// The `[traefik]` table.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TraefikSettings {
    /// The prefix of the tags.
    pub prefix: String,
    /// Publish services that have no `enable` tag.
    pub exposed_by_default: bool,
    /// Reach Consul's instances through Connect, unless their tag `consulcatalog.connect` is false.
    pub connect_by_default: bool,
    /// The rule of a router that has none, as a Go template.
    #[schemars(with = "String")]
    pub(super) default_rule: Template,
    /// Only instances whose tags meet this expression are published, as in ``Tag(`public`)``.
    #[schemars(with = "String")]
    pub(super) constraints: Constraints,
    /// Send no traffic to an instance that has a check with a warning.
    pub(super) only_passing: bool,
    /// The syntax of the rules that state none. By default each rule's matchers decide.
    pub(super) rule_syntax: Option<RuleSyntax>,
    /// For each listener, what it adds to its routers.
    #[serde(deserialize_with = "entry_point::by_listener")]
    #[schemars(with = "BTreeMap<String, EntryPoint>")]
    pub(super) entry_points: BTreeMap<String, EntryPoint>,
    /// The domain that ends the host in version 1's default rule.
    pub(super) domain: String,
    /// Accept any certificate from an instance with `scheme=https`.
    pub(super) insecure_skip_verify: bool,
    /// Also serve routers with no `tls` key on the TLS listeners.
    pub(super) tls_by_default: bool,
    /// The names of TLS options and servers transports that are safe to ignore.
    ignore: Vec<String>,
    /// HTTP routers, middlewares, services and servers transports, as in Traefik's dynamic files.
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    http: FileSection,
    /// TCP routers, middlewares, services and servers transports, as in Traefik's dynamic files.
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    tcp: FileSection,
    /// UDP routers and services, as in Traefik's dynamic files.
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    udp: FileSection,
    /// The transport of HTTP services that name none, as in Traefik's static file.
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    servers_transport: Transport,
    /// The transport of TCP services that name none, as in Traefik's static file.
    #[schemars(with = "BTreeMap<String, serde_json::Value>")]
    tcp_servers_transport: Transport,
    /// Where the keys of `http`, `tcp` and `udp` were written, as `FILE:LINE`, for messages.
    pub(super) lines: BTreeMap<String, String>,
}

impl Default for TraefikSettings {
    fn default() -> Self {
        let rule = [
            Piece::Text("Host(`".into()),
            Piece::NormalizedName,
            Piece::Text("`)".into()),
        ];
        Self {
            prefix: "traefik".into(),
            exposed_by_default: false,
            connect_by_default: false,
            default_rule: Template(rule.into()),
            constraints: Constraints::default(),
            only_passing: false,
            rule_syntax: None,
            entry_points: BTreeMap::new(),
            domain: String::new(),
            insecure_skip_verify: false,
            tls_by_default: false,
            ignore: Vec::new(),
            http: FileSection::default(),
            tcp: FileSection::default(),
            udp: FileSection::default(),
            servers_transport: Transport::default(),
            tcp_servers_transport: Transport::default(),
            lines: BTreeMap::new(),
        }
    }
}

impl TraefikSettings {
    /// Whether `[traefik.http]`, `[traefik.tcp]` or `[traefik.udp]` defines anything, or a default
    /// transport is set.
    pub fn has_files(&self) -> bool {
        SectionKind::IN_FILES.into_iter().any(|kind| {
            *self.files(kind) != FileSection::default()
                || *self.default_transport(kind).1 != Transport::default()
        })
    }

    pub(super) fn files(&self, kind: SectionKind) -> &FileSection {
        match kind {
            SectionKind::Tcp => &self.tcp,
            SectionKind::Udp => &self.udp,
            _ => &self.http,
        }
    }

    /// The transport of the services that name none, after its key in Traefik's static file.
    pub(super) fn default_transport(&self, kind: SectionKind) -> (&'static str, &Transport) {
        match kind {
            SectionKind::Tcp => ("tcpserverstransport", &self.tcp_servers_transport),
            _ => ("serverstransport", &self.servers_transport),
        }
    }

    pub(crate) fn has_entry_points(&self) -> bool {
        !self.entry_points.is_empty()
    }

    /// Checks that `text` can be the value of `default_rule`.
    pub(crate) fn check_default_rule(text: &str) -> Result<(), String> {
        Template::try_from(text.to_owned()).map(drop)
    }

    /// Whether the TLS options or the servers transport of this name are safe to ignore.
    pub(super) fn ignores(&self, name: &str) -> bool {
        let listed = |item: &String| item.trim().eq_ignore_ascii_case(name);
        matches!(name.split('@').next(), Some("" | "default")) || self.ignore.iter().any(listed)
    }
}

/// A version of Traefik's rule syntax.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum RuleSyntax {
    V2,
    V3,
}

impl From<RuleSyntax> for Syntax {
    fn from(stated: RuleSyntax) -> Self {
        match stated {
            RuleSyntax::V2 => Self::V2,
            RuleSyntax::V3 => Self::V3,
        }
    }
}

/// A Go template, limited to the actions that default rules use.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Template(Vec<Piece>);

/// A run of literal text, or one action of a template.
#[derive(Debug, Clone, PartialEq)]
enum Piece {
    Text(String),
    Name,
    NormalizedName,
    Label(String),
}

impl Template {
    pub(super) fn render(&self, name: &str, labels: &Labels) -> String {
        let text = |piece: &Piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Name => name.to_owned(),
            Piece::NormalizedName => normalize(name),
            Piece::Label(key) => key
                .strip_prefix("traefik.")
                .and_then(|key| labels.other.get(key).cloned())
                .unwrap_or_default(),
        };
        self.0.iter().map(text).collect()
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut pieces = Vec::new();
        let mut rest = text.trim();
        while let Some((before, after)) = rest.split_once("{{") {
            let (action, after) = after.split_once("}}").ok_or("default_rule lacks a }}")?;
            pieces.extend([Piece::Text(before.into()), piece(action)?]);
            rest = after;
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Self(pieces))
    }
}

fn piece(action: &str) -> Result<Piece, String> {
    match action.split_whitespace().collect::<Vec<_>>()[..] {
        [".Name"] => Ok(Piece::Name),
        ["normalize", ".Name"] | [".Name", "|", "normalize"] => Ok(Piece::NormalizedName),
        ["index", ".Labels", key] if key.starts_with('"') && key.ends_with('"') => {
            Ok(Piece::Label(key.trim_matches('"').to_ascii_lowercase()))
        }
        _ => Err(format!(
            "default_rule cannot hold {action:?}: it takes .Name, normalize .Name and index .Labels \"KEY\""
        )),
    }
}
