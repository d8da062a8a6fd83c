//! Reads a servers transport: the static default, or one that a dynamic file names.
//!
//! The certificates are read here, while the config is loaded. A transport with an error refuses
//! the routers that use it, since it may decide which servers are trusted.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;

use super::files::flatten;
use super::labels::{Fields, duration, flag, is_on, items, text};
use crate::{CertificateFile, KeyFile, ProxyProtocol, ServersTransport};

/// A compiled servers transport.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(try_from = "toml::Table")]
pub(super) struct Transport {
    /// `None` if the transport changes nothing about connections.
    pub connections: Option<Arc<ServersTransport>>,
    pub response_timeout: Option<Duration>,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub unsupported: Vec<String>,
    pub differences: Vec<String>,
}

impl TryFrom<toml::Table> for Transport {
    type Error = String;

    fn try_from(table: toml::Table) -> Result<Self, String> {
        Self::read(&flatten(&toml::Value::Table(table)))
    }
}

impl Transport {
    pub fn read(written: &Fields) -> Result<Self, String> {
        // A TCP transport has the same keys as an HTTP one, but nests them differently.
        let unnested = |(key, value): (&String, &String)| {
            let key = key.trim_start_matches("tls.");
            let key = key.trim_start_matches("forwardingtimeouts.");
            (key.to_owned(), value.clone())
        };
        let fields: Fields = written.iter().map(unnested).collect();
        let timeout = |key| duration(&fields, key).map(|it| it.filter(|it| !it.is_zero()));
        let server_name = text(&fields, "servername");
        let mut connections = ServersTransport {
            tls_digest: 0,
            server_name: (!server_name.is_empty()).then(|| server_name.to_owned()),
            trust_any_certificate: flag(&fields, "insecureskipverify")? == Some(true),
            ca: root_cas(&fields)?,
            client_certificate: client_certificate(&fields)?,
            connect_timeout: timeout("dialtimeout")?,
        };
        let changes_nothing = connections == ServersTransport::default();
        connections.tls_digest = tls_digest(&connections);
        let version = fields.get("proxyprotocol.version");
        let mut transport = Self {
            connections: (!changes_nothing).then(|| Arc::new(connections)),
            response_timeout: timeout("responseheadertimeout")?,
            proxy_protocol: is_on(&fields, "proxyprotocol")
                .then(|| version.map_or("2", String::as_str).parse())
                .transpose()?,
            ..Self::default()
        };
        for key in fields.keys() {
            transport.check_key(key)?;
        }
        Ok(transport)
    }

    /// Notes a key that has no effect, and fails for one that restricts the servers to trust.
    fn check_key(&mut self, key: &str) -> Result<(), String> {
        let difference = match key.split(['.', '[']).next().unwrap_or(key) {
            "certificates" if key.starts_with("certificates[1].cert") => {
                let text = "`certificates[1]` has no effect: only the first is presented";
                self.unsupported.push(text.into());
                return Ok(());
            }
            ""
            | "tls"
            | "forwardingtimeouts"
            | "servername"
            | "insecureskipverify"
            | "rootcas"
            | "certificates"
            | "dialtimeout"
            | "responseheadertimeout"
            | "proxyprotocol" => {
                return Ok(());
            }
            "peercerturi" | "peercertsans" | "spiffe" => {
                return Err(format!("`{key}` is not supported"));
            }
            "disablehttp2" => "tagway always speaks HTTP/1.1 to an https server",
            "maxidleconnsperhost" | "idleconntimeout" => "[upstream] idle_timeout applies",
            "readidletimeout" | "pingtimeout" | "dialkeepalive" => "idle connections get no pings",
            "terminationdelay" => "each side closes in its own time",
            _ => {
                self.unsupported.push(format!("`{key}` has no effect"));
                return Ok(());
            }
        };
        self.differences
            .push(format!("`{key}` has no effect: {difference}"));
        Ok(())
    }
}

fn tls_digest(transport: &ServersTransport) -> u64 {
    let chain = transport.client_certificate.as_ref().map(|it| &it.0);
    let mut hasher = DefaultHasher::new();
    (&transport.server_name, &transport.ca, chain).hash(&mut hasher);
    hasher.finish()
}

fn root_cas(fields: &Fields) -> Result<Option<CertificateFile>, String> {
    let listed = fields.iter().filter(|(key, _)| key.starts_with("rootcas"));
    let listed = listed.filter(|(_, value)| !value.is_empty());
    let read = listed.map(|(_, value)| CertificateFile::from_path_or_pem(value));
    let files: Result<Vec<_>, _> = read.collect();
    let files = files.map_err(|cause| format!("`rootcas` is unusable: {cause}"))?;
    Ok(files.into_iter().reduce(CertificateFile::joined))
}

fn client_certificate(fields: &Fields) -> Result<Option<(CertificateFile, KeyFile)>, String> {
    let read = |pair: &Fields| {
        let chain = CertificateFile::from_path_or_pem(text(pair, "certfile"))?;
        let key = KeyFile::from_path_or_pem(text(pair, "keyfile"))?;
        chain.check_key(&key).map(|()| (chain, key))
    };
    let first = items(fields, "certificates").first().map(read).transpose();
    first.map_err(|cause| format!("`certificates` is unusable: {cause}"))
}
