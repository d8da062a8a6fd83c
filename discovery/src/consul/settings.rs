//! How to reach Consul, from the variables that Consul's own CLI reads.

use std::fmt;
use std::path::{Path, PathBuf};

use reqwest::{Certificate, Identity, Url};

/// A setting that cannot work. The message names it, and holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConsulError(pub(super) String);

#[derive(Clone)]
pub struct ConsulSettings {
    /// The KV folder that holds policy. May be empty.
    pub kv_prefix: String,
    /// The most sockets to hold at Consul.
    pub max_connections: usize,
    pub(super) url: Url,
    pub(super) unix_socket: Option<PathBuf>,
    pub(super) token: Option<String>,
    pub(super) token_file: Option<PathBuf>,
    pub(super) basic_auth: Option<String>,
    /// `None` for the default one, which is all that the community edition has.
    pub(super) namespace: Option<String>,
    pub(super) partition: Option<String>,
    pub(super) tls: Tls,
}

#[derive(Clone, Default)]
pub(super) struct Tls {
    pub skip_verify: bool,
    /// When empty, the system's roots are trusted.
    pub roots: Vec<Certificate>,
    pub identity: Option<Identity>,
    pub server_name: Option<String>,
}

impl ConsulSettings {
    /// Reads the `CONSUL_*` variables. `url` overrides `CONSUL_HTTP_ADDR`.
    pub fn from_env(url: Option<&str>) -> Result<Self, ConsulError> {
        Self::from_variables(url, &Variables(&|name| std::env::var(name).ok()))
    }

    fn from_variables(url: Option<&str>, variables: &Variables) -> Result<Self, ConsulError> {
        let address = (url.and_then(non_blank))
            .or_else(|| variables.text("CONSUL_HTTP_ADDR"))
            .unwrap_or_else(|| "127.0.0.1:8500".to_owned());
        let unix_socket = address.strip_prefix("unix://").map(PathBuf::from);
        let url = match unix_socket {
            Some(_) => parse_url("localhost", false)?,
            None => parse_url(&address, variables.flag("CONSUL_HTTP_SSL")? == Some(true))?,
        };
        let token_file = variables.file("CONSUL_HTTP_TOKEN_FILE")?;
        let scope = |name| variables.text(name).filter(|scope| scope != "default");
        let settings = Self {
            kv_prefix: "tagway/".to_owned(),
            max_connections: 64,
            tls: match url.scheme() {
                "https" => Tls::from_variables(variables)?,
                _ => Tls::default(),
            },
            url,
            unix_socket,
            token: (token_file.and_then(|bytes| non_blank(&String::from_utf8_lossy(&bytes))))
                .or_else(|| variables.text("CONSUL_HTTP_TOKEN")),
            token_file: variables.text("CONSUL_HTTP_TOKEN_FILE").map(PathBuf::from),
            basic_auth: variables.text("CONSUL_HTTP_AUTH"),
            namespace: scope("CONSUL_NAMESPACE"),
            partition: scope("CONSUL_PARTITION"),
        };
        if settings.namespace.as_deref() == Some("*") {
            return refuse("CONSUL_NAMESPACE must name one namespace, not *");
        }
        if (settings.token.as_ref()).is_some_and(|token| token.contains(char::is_control)) {
            return refuse("the Consul token must be a single line");
        }
        Ok(settings)
    }

    /// Which catalog these settings read.
    pub(super) fn scope(&self) -> String {
        let scopes = [
            ("namespace", &self.namespace),
            ("partition", &self.partition),
        ];
        let named = (scopes.into_iter())
            .filter_map(|(kind, name)| Some(format!(" {kind}={}", name.as_ref()?)));
        self.address() + &named.collect::<String>()
    }

    /// Where Consul is, for messages.
    pub(super) fn address(&self) -> String {
        match &self.unix_socket {
            Some(path) => format!("unix://{}", path.display()),
            None => self.url.as_str().trim_end_matches('/').to_owned(),
        }
    }
}

impl fmt::Debug for ConsulSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConsulSettings")
            .field("address", &self.address())
            .field("kv_prefix", &self.kv_prefix)
            .field("max_connections", &self.max_connections)
            .finish_non_exhaustive()
    }
}

impl Tls {
    fn from_variables(variables: &Variables) -> Result<Self, ConsulError> {
        let certificate = variables.file("CONSUL_CLIENT_CERT")?;
        let identity = match (certificate, variables.file("CONSUL_CLIENT_KEY")?) {
            (None, None) => None,
            (Some(certificate), Some(key)) => Some(
                Identity::from_pem(&[certificate, key].join(&b'\n')).or_else(|_| {
                    refuse("CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY must be PEM files")
                })?,
            ),
            _ => return refuse("set both CONSUL_CLIENT_CERT and CONSUL_CLIENT_KEY, or neither"),
        };
        let mut roots = Vec::new();
        for name in ["CONSUL_CACERT", "CONSUL_CAPATH"] {
            let Some(path) = variables.text(name) else {
                continue;
            };
            match certificates_in(Path::new(&path)) {
                Ok(found) if !found.is_empty() => roots.extend(found),
                Ok(_) => return refuse(format!("{name}: {path} holds no PEM certificate")),
                Err(error) => return refuse(format!("{name}: cannot read {path}: {error}")),
            }
        }
        Ok(Self {
            skip_verify: variables.flag("CONSUL_HTTP_SSL_VERIFY")? == Some(false),
            roots,
            identity,
            server_name: variables.text("CONSUL_TLS_SERVER_NAME"),
        })
    }
}

/// The certificates in a file, or in the files of a folder.
fn certificates_in(path: &Path) -> std::io::Result<Vec<Certificate>> {
    if !path.is_dir() {
        return Ok(Certificate::from_pem_bundle(&std::fs::read(path)?).unwrap_or_default());
    }
    let mut found = Vec::new();
    for entry in path.read_dir()? {
        let file = entry?.path();
        if file.is_file() {
            found.extend(certificates_in(&file)?);
        }
    }
    Ok(found)
}

fn parse_url(address: &str, tls: bool) -> Result<Url, ConsulError> {
    if address.contains('@') {
        return refuse("the Consul address holds a password: put it in CONSUL_HTTP_AUTH");
    }
    let (scheme, rest) = address.split_once("://").unwrap_or(("http", address));
    let scheme = match scheme.to_ascii_lowercase().as_str() {
        "http" if !tls => Some("http"),
        "http" | "https" => Some("https"),
        _ => None,
    };
    let url = scheme.and_then(|scheme| Url::parse(&format!("{scheme}://{rest}")).ok());
    match url {
        Some(url) if url.query().is_none() && url.fragment().is_none() => Ok(url),
        _ => refuse(
            "the Consul address must be HOST:PORT, http://HOST:PORT, https://HOST:PORT or unix://PATH",
        ),
    }
}

struct Variables<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    fn text(&self, name: &str) -> Option<String> {
        non_blank(&self.0(name)?)
    }

    fn flag(&self, name: &str) -> Result<Option<bool>, ConsulError> {
        let parse = |text: String| match text.to_ascii_lowercase().as_str() {
            "1" | "t" | "true" => Ok(true),
            "0" | "f" | "false" => Ok(false),
            _ => refuse(format!("{name} must be true or false, not {text:?}")),
        };
        self.text(name).map(parse).transpose()
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>, ConsulError> {
        let read = |path: String| {
            std::fs::read(&path).or_else(|e| refuse(format!("{name}: cannot read {path}: {e}")))
        };
        self.text(name).map(read).transpose()
    }
}

pub(super) fn non_blank(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

pub(super) fn refuse<T>(message: impl Into<String>) -> Result<T, ConsulError> {
    Err(ConsulError(message.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(url: Option<&str>, set: &[(&str, &str)]) -> Result<ConsulSettings, ConsulError> {
        let get = |name: &str| Some(set.iter().find(|pair| pair.0 == name)?.1.to_owned());
        ConsulSettings::from_variables(url, &Variables(&get))
    }

    #[test]
    fn addresses_are_read_as_consul_reads_them() {
        let address = |url, set| settings(url, set).unwrap().address();
        assert_eq!(address(None, &[]), "http://127.0.0.1:8500");
        let set = [("CONSUL_HTTP_ADDR", " c:1\n"), ("CONSUL_HTTP_SSL", "True")];
        assert_eq!(address(None, &set), "https://c:1");
        assert_eq!(address(Some(""), &set), "https://c:1");
        assert_eq!(address(Some("[::1]:2"), &set), "https://[::1]:2");
        assert_eq!(address(Some("HTTPS://c/consul/"), &[]), "https://c/consul");
        assert_eq!(address(Some("unix:///run/c"), &[]), "unix:///run/c");
    }

    #[test]
    fn a_bad_setting_is_named() {
        for (name, value) in [
            ("CONSUL_HTTP_SSL_VERIFY", "maybe"),
            ("CONSUL_HTTP_TOKEN_FILE", "/no/such/file"),
            ("CONSUL_CACERT", "Cargo.toml"),
            ("CONSUL_CLIENT_CERT", "Cargo.toml"),
            ("CONSUL_NAMESPACE", "*"),
        ] {
            let error = settings(Some("https://c"), &[(name, value)]).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }

    #[test]
    fn secrets_are_never_shown() {
        let set = [
            ("CONSUL_HTTP_TOKEN", "hush"),
            ("CONSUL_HTTP_AUTH", "me:hush"),
        ];
        for url in ["c:1", "http://me:hush@c:1", "c:1/?token=hush", "ftp://c"] {
            assert!(!format!("{:?}", settings(Some(url), &set)).contains("hush"));
        }
    }
}
