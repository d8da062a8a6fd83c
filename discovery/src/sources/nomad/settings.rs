//! The settings of the Nomad source.
//!
//! The address, token and TLS settings come from the variables that Nomad's CLI reads. Inside a
//! Nomad task, the Task API socket and the workload identity are the defaults.

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use tagway_config::ApiSettings;

use crate::api::{
    ApiAddress, Credentials, Environment, Product, ServerModel, SettingError, TlsOptions, non_blank,
};

/// How to reach Nomad, and what to read there. `Debug` shows no secret.
#[derive(Clone)]
pub struct NomadSettings {
    /// The namespaces to read. `*` stands for all, and none for the one that the variables give.
    pub namespaces: Vec<String>,
    /// Where in Nomad's Variables traffic policy is kept. `None` if it is kept elsewhere.
    pub policy_prefix: Option<String>,
    /// `NOMAD_NAMESPACE`, which may be `*`.
    namespace: String,
    pub(super) region: Option<String>,
    pub(super) api: ApiAddress,
    pub(super) credentials: Credentials,
    through_task_api: bool,
}

impl NomadSettings {
    /// Reads the `NOMAD_*` variables. `url` overrides `NOMAD_ADDR`.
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
        let secrets = variables.text("NOMAD_SECRETS_DIR");
        let given = url
            .and_then(non_blank)
            .or_else(|| variables.text("NOMAD_ADDR"));
        let task_api = variables
            .text("NOMAD_UNIX_ADDR")
            .or_else(|| Some(format!("{}/api.sock", secrets.as_ref()?)))
            .map(|path| format!("unix://{}", path.trim_start_matches("unix://")));
        let address = given.as_ref().or(task_api.as_ref());
        let tls = TlsOptions {
            force: false,
            skip_verify: variables.flag("NOMAD_SKIP_VERIFY")? == Some(true),
        };

        // A workload identity is a JWT, which Nomad renews in the file only. An ACL token has no
        // dot.
        let token = variables.text("NOMAD_TOKEN");
        let uses_identity = token.as_ref().is_none_or(|token| token.contains('.'));
        let identity_file = match secrets {
            Some(folder) if uses_identity => Some(PathBuf::from(folder).join("nomad_token")),
            _ => None,
        };
        Ok(Self {
            namespaces: Vec::new(),
            policy_prefix: None,
            namespace: variables
                .text("NOMAD_NAMESPACE")
                .unwrap_or_else(|| "default".into()),
            region: variables.text("NOMAD_REGION"),
            through_task_api: task_api.is_some() && address == task_api.as_ref(),
            api: ApiAddress::new(
                Product::Nomad,
                address.map_or("127.0.0.1:4646", String::as_str),
                tls,
                variables,
            )?,
            credentials: Credentials::new(Product::Nomad, token, identity_file, variables)?,
        })
    }

    /// Where the records and locks that replicas share are kept. Nomad writes nothing to `*`.
    pub(super) fn own_namespace(&self) -> &str {
        if self.namespace == Namespaces::WILDCARD {
            "default"
        } else {
            &self.namespace
        }
    }

    pub(super) fn watched(&self) -> Namespaces {
        let mut names: BTreeSet<_> = self
            .namespaces
            .iter()
            .filter_map(|n| non_blank(n))
            .collect();
        if names.is_empty() {
            names.insert(self.namespace.clone());
        }
        if names.contains(Namespaces::WILDCARD) {
            Namespaces::All
        } else {
            Namespaces::Named(names)
        }
    }

    /// Identifies the catalog that these settings read. It is saved with the catalog, and compared
    /// at a start.
    pub(super) fn scope(&self) -> String {
        // The socket's path changes with every allocation.
        let address = if self.through_task_api {
            "task-api".to_owned()
        } else {
            self.api.address()
        };
        let region = self.region.as_deref().unwrap_or_default();
        let namespaces = self.watched().names().join(",");
        format!("{address} region={region} namespaces={namespaces}")
    }
}

impl fmt::Debug for NomadSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NomadSettings")
            .field("address", &self.api.address())
            .field("namespaces", &self.watched())
            .finish_non_exhaustive()
    }
}

/// The namespaces to follow.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Namespaces {
    All,
    /// At least one.
    Named(BTreeSet<String>),
}

impl Namespaces {
    pub const WILDCARD: &str = "*";

    pub fn includes(&self, namespace: &str) -> bool {
        match self {
            Self::All => true,
            Self::Named(names) => names.contains(namespace),
        }
    }

    /// The values of `?namespace=` that together cover them.
    pub fn names(&self) -> Vec<String> {
        match self {
            Self::All => vec![Self::WILDCARD.to_owned()],
            Self::Named(names) => names.iter().cloned().collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(url: Option<&str>, set: &[(&str, &str)]) -> Result<NomadSettings, SettingError> {
        let get = |name: &str| Some(set.iter().find(|pair| pair.0 == name)?.1.to_owned());
        NomadSettings::from_variables(url, &Environment(&get))
    }

    #[test]
    fn a_task_uses_its_socket_unless_told_otherwise() {
        let address = |url, set| settings(url, set).unwrap().api.address();
        let set = [
            ("NOMAD_SECRETS_DIR", "/secrets"),
            ("NOMAD_UNIX_ADDR", "unix:///s/api.sock"),
            ("NOMAD_ADDR", " https://n:1\n"),
        ];
        assert_eq!(address(None, &set[..0]), "http://127.0.0.1:4646");
        assert_eq!(address(None, &set[..1]), "unix:///secrets/api.sock");
        assert_eq!(address(None, &set[..2]), "unix:///s/api.sock");
        assert_eq!(address(None, &set), "https://n:1");
        assert_eq!(address(Some("m:2"), &set), "http://m:2");
    }

    #[test]
    fn the_namespaces_given_outrank_the_variable() {
        let mut settings = settings(None, &[("NOMAD_NAMESPACE", "shop")]).unwrap();
        assert_eq!(settings.watched().names(), ["shop"]);
        settings.namespaces = vec!["b".into(), " a ".into(), "b".into()];
        assert_eq!(settings.watched().names(), ["a", "b"]);
        settings.namespaces.push("*".into());
        assert_eq!(settings.watched(), Namespaces::All);
    }

    #[test]
    fn a_bad_setting_is_named() {
        for name in ["NOMAD_SKIP_VERIFY", "NOMAD_CACERT", "NOMAD_CLIENT_KEY"] {
            let error = settings(Some("https://n"), &[(name, "Cargo.toml")]).unwrap_err();
            assert!(error.to_string().contains(name), "{error}");
        }
    }
}
