//! The settings of the Consul source.
//!
//! The address, token and TLS settings come from the variables that Consul's own CLI reads. The
//! caller sets the public fields from tagway's config.

use std::fmt;
use std::sync::Arc;

use tagway_config::{ApiSettings, ConnectSelector};
use tokio::sync::watch;

use crate::api::{
    ApiAddress, Credentials, Environment, Product, ServerModel, SettingError, TlsOptions,
    invalid_setting, non_blank,
};

/// How to reach Consul, and what to read there. `Debug` shows no secret.
#[derive(Clone)]
pub struct ConsulSettings {
    /// The KV folder that holds policy. May be empty.
    pub kv_prefix: String,
    /// The most sockets to hold at Consul.
    pub max_connections: usize,
    /// The datacenters to follow besides the agent's own.
    pub failover: Vec<String>,
    /// Which of an instance's tagged addresses to connect to, such as `wan`.
    pub tagged_address: Option<String>,
    /// The KV path of Fabio's route commands, for as long as they are to be followed.
    pub fabio_path: watch::Receiver<Option<String>>,
    /// Selects the services whose sidecars are followed.
    pub connect_selector: watch::Receiver<ConnectSelector>,
    pub(super) api: ApiAddress,
    pub(super) credentials: Credentials,
    /// `None` for the default one, which is all that the community edition has.
    pub(super) namespace: Option<String>,
    pub(super) partition: Option<String>,
}

impl ConsulSettings {
    /// Reads the `CONSUL_*` variables. `url` overrides `CONSUL_HTTP_ADDR`.
    pub fn from_env(url: Option<&str>) -> Result<Self, SettingError> {
        Self::from_variables(url, &Environment(&|name| std::env::var(name).ok()))
    }

    /// Like [`Self::from_env`], but each key of `api` takes the place of its variable.
    pub fn from_config(url: Option<&str>, api: &ApiSettings) -> Result<Self, SettingError> {
        let variable = |name: &str| api.in_place_of(name).or_else(|| std::env::var(name).ok());
        Self::from_variables(url, &Environment(&variable))
    }

    /// Settings for the simulation, with `variables` in place of the environment. Not a stable API.
    #[doc(hidden)]
    pub fn for_model(
        model: Arc<dyn ServerModel>,
        variables: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self, SettingError> {
        let mut settings = Self::from_variables(None, &Environment(variables))?;
        settings.api.model = Some(model);
        Ok(settings)
    }

    fn from_variables(url: Option<&str>, variables: &Environment) -> Result<Self, SettingError> {
        let address = url
            .and_then(non_blank)
            .or_else(|| variables.text("CONSUL_HTTP_ADDR"))
            .unwrap_or_else(|| "127.0.0.1:8500".to_owned());
        let tls = TlsOptions {
            force: variables.flag("CONSUL_HTTP_SSL")? == Some(true),
            skip_verify: variables.flag("CONSUL_HTTP_SSL_VERIFY")? == Some(false),
        };
        // Unlike a later one, the first read of the token file must work.
        let token = variables
            .file("CONSUL_HTTP_TOKEN_FILE")?
            .and_then(|bytes| non_blank(&String::from_utf8_lossy(&bytes)))
            .or_else(|| variables.text("CONSUL_HTTP_TOKEN"));
        let token_file = variables.text("CONSUL_HTTP_TOKEN_FILE").map(Into::into);
        let scope = |name| variables.text(name).filter(|scope| scope != "default");
        let settings = Self {
            fabio_path: watch::channel(None).1,
            connect_selector: watch::channel(ConnectSelector::default()).1,
            kv_prefix: "tagway/".to_owned(),
            max_connections: 64,
            failover: Vec::new(),
            tagged_address: None,
            api: ApiAddress::new(Product::Consul, &address, tls, variables)?,
            credentials: Credentials::new(Product::Consul, token, token_file, variables)?,
            namespace: scope("CONSUL_NAMESPACE"),
            partition: scope("CONSUL_PARTITION"),
        };
        if settings.namespace.as_deref() == Some("*") {
            return invalid_setting("CONSUL_NAMESPACE must name one namespace, not *");
        }
        Ok(settings)
    }

    /// Identifies the catalog that these settings read. It is saved with the catalog, and compared
    /// at a start.
    pub(super) fn scope(&self) -> String {
        let scopes = [
            ("namespace", &self.namespace),
            ("partition", &self.partition),
            ("tagged_address", &self.tagged_address),
        ];
        let named = scopes
            .into_iter()
            .filter_map(|(kind, name)| Some(format!(" {kind}={}", name.as_ref()?)));
        self.address() + &named.collect::<String>()
    }

    /// Where Consul is, for messages.
    pub(super) fn address(&self) -> String {
        self.api.address()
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

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(url: Option<&str>, set: &[(&str, &str)]) -> Result<ConsulSettings, SettingError> {
        let get = |name: &str| Some(set.iter().find(|pair| pair.0 == name)?.1.to_owned());
        ConsulSettings::from_variables(url, &Environment(&get))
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
