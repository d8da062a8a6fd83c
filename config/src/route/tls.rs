//! The route options `tls-options=` and `cert-resolver=`, which Traefik's routers use too.

use super::RouteSpec;
use crate::text::unknown_name_error;
use crate::{FilterDefinition, FilterRef, RequiredTls, TlsOptions, Vocabulary};

impl RouteSpec {
    /// Makes the route take only connections that meet the TLS options of this name.
    pub(crate) fn require_tls(&mut self, name: &str, known: &Vocabulary) -> Result<(), String> {
        let name = name.trim().to_ascii_lowercase();
        let options = match known.tls_options.get(&name) {
            Some(options) if options.shut => {
                return Err(format!("the TLS options {name:?} are shut"));
            }
            Some(_) if name == TlsOptions::DEFAULT_NAME => return Ok(()),
            Some(options) => options.clone(),
            // A tag that is checked without its config may name anything.
            None if known.filters.is_none() => Default::default(),
            None => {
                let names: Vec<_> = known.tls_options.keys().map(String::as_str).collect();
                return Err(unknown_name_error("TLS options", &name, &names));
            }
        };
        let required = FilterDefinition::RequiredTls(RequiredTls {
            name: name.clone(),
            options,
        });
        // The check comes first, so that no other filter answers on a connection that fails it.
        self.filters.insert(0, FilterRef::inline(&name, required));
        Ok(())
    }

    /// Names the `[acme.resolver.NAME]` that orders the certificate for the route's host.
    pub(super) fn set_resolver(&mut self, name: &str, known: &Vocabulary) -> Result<(), String> {
        let name = name.to_ascii_lowercase();
        let resolvers = known.acme.iter().flat_map(|acme| acme.resolvers.keys());
        let names: Vec<_> = resolvers.map(String::as_str).collect();
        if known.filters.is_some() && !names.contains(&name.as_str()) {
            return Err(unknown_name_error("resolver", &name, &names));
        }
        self.cert_resolver = Some(name);
        Ok(())
    }
}

impl FilterRef {
    /// The TLS options that this filter requires, if it stands for `tls-options=`.
    pub fn required_tls(&self) -> Option<&RequiredTls> {
        if let Self::Inline(inline) = self
            && let FilterDefinition::RequiredTls(required) = inline.definition()
        {
            return Some(required);
        }
        None
    }
}
