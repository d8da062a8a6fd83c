//! Validates the `[[service]]` tables. Each is one fixed instance, or names DNS SRV records.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::error::FileError;
use super::tables::lower_case_name;
use super::values::List;
use crate::registration::{check_counts, default_weight};
use crate::server_url::ServerUrl;
use crate::srv::{DnsServers, parse_name};
use crate::text::format_duration;
use crate::{
    Address, Check, InstanceTags, Probe, Protocol, Registration, SrvService, Vocabulary, check_name,
};

const NEEDS_ONE_ORIGIN: &str =
    "a [[service]] table needs exactly one of `address`, `url` and `srv`";

/// A fixed instance's service, id and registration.
type FixedInstance = (String, String, Registration);

/// A `[[service]]` table, which is one fixed instance, or the instances that SRV records list.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ServiceTable {
    /// The service's name.
    #[schemars(with = "String")]
    name: Spanned<String>,
    /// The instance's id. The default is made of the name and the address. With `srv`, it is what
    /// the instances' ids begin with.
    id: Option<String>,
    /// The instance's address, as `HOST:PORT`.
    address: Option<Address>,
    /// The instance's protocol and address, such as `https://example.com`, in place of `address`.
    url: Option<String>,
    /// The name of DNS SRV records that list the instances, in place of `address`.
    #[schemars(with = "Option<String>")]
    srv: Option<Spanned<String>>,
    /// The DNS servers to ask for `srv`, in place of those at the top of the file.
    #[serde(default)]
    #[schemars(with = "List<String>")]
    dns_servers: Option<List<DnsServers>>,
    /// The instance's tags, as they would be in a catalog.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    tags: Vec<Spanned<String>>,
    /// The instance's weight within its pool. With `srv`, it multiplies the records' weights.
    #[serde(default = "default_weight")]
    weight: u32,
    /// Health checks, all of which must pass.
    #[serde(default)]
    checks: Vec<Check>,
}

impl ServiceTable {
    /// Returns the instance's address, and turns the scheme of its `url` into tags.
    fn address(&mut self) -> Result<Address, String> {
        let url: ServerUrl = match (&self.address, &self.url) {
            (Some(address), None) => return Ok(address.clone()),
            (None, Some(url)) => url.parse()?,
            _ => return Err(NEEDS_ONE_ORIGIN.into()),
        };
        if !url.path.is_empty() {
            return Err("the URL cannot have a path: give its routes `prepend`".into());
        }
        if url.protocol == Protocol::Http {
            return Ok(url.address);
        }
        let mut tags = vec![format!("tagway.proto={:?}", url.protocol).to_lowercase()];
        // The registry's own checks speak only plain HTTP.
        for check in &self.checks {
            if let Probe::Http(path) = &check.probe {
                let [interval, timeout] = [check.interval, check.timeout].map(format_duration);
                tags.push(format!(
                    "tagway.check={path} interval={interval} timeout={timeout}"
                ));
            }
        }
        if tags.len() > 2 {
            return Err("an https or h2c instance may have one `http` check".into());
        }
        self.checks.retain(|check| check.probe == Probe::Tcp);
        let spanned = |tag| Spanned::new(self.name.span(), tag);
        self.tags.extend(tags.into_iter().map(spanned));
        Ok(url.address)
    }

    fn check_tags(&self, known: &Vocabulary) -> Result<(), FileError> {
        for tag in &self.tags {
            let parsed = InstanceTags::parse(std::slice::from_ref(tag.get_ref()), known);
            if let Some(error) = parsed.errors.first() {
                return Err(FileError::at(tag, error.to_string()));
            }
        }
        Ok(())
    }

    fn into_fixed(mut self, known: &Vocabulary) -> Result<FixedInstance, FileError> {
        let address = self.address();
        let error = |cause: String| FileError::at(&self.name, cause);
        let address = address.map_err(error)?;
        if self.dns_servers.is_some() {
            return Err(error(
                "`dns_servers` applies only to a table with `srv`".into(),
            ));
        }
        self.check_tags(known)?;
        let name = self.name.get_ref().trim().to_owned();
        let plain = address.to_string().replace(['[', ']'], "");
        let id = self.id.unwrap_or_else(|| format!("{name}-{plain}"));
        check_name(&id).map_err(error)?;
        let registration = Registration {
            address,
            tags: self.tags.into_iter().map(Spanned::into_inner).collect(),
            weight: self.weight,
            checks: self.checks,
            ttl: None,
        };
        registration.validate().map_err(error)?;
        Ok((name, id, registration))
    }

    fn into_srv(
        self,
        srv: &Spanned<String>,
        default_servers: &[SocketAddr],
        known: &Vocabulary,
    ) -> Result<SrvService, FileError> {
        if self.address.is_some() || self.url.is_some() {
            return Err(FileError::at(srv, NEEDS_ONE_ORIGIN));
        }
        let name = parse_name(srv.get_ref()).map_err(|cause| FileError::at(srv, cause))?;
        self.check_tags(known)?;
        let service = self.name.get_ref().trim().to_owned();
        let id_prefix = self.id.unwrap_or_else(|| service.clone());
        check_name(&id_prefix)
            .and(check_counts(self.tags.len(), self.checks.len()))
            .map_err(|cause| FileError::at(&self.name, cause))?;
        let mut dns_servers = DnsServers::join(&self.dns_servers.unwrap_or_default().0);
        if dns_servers.is_empty() {
            dns_servers = default_servers.to_vec();
        }
        Ok(SrvService {
            service,
            id_prefix,
            name,
            dns_servers,
            tags: self.tags.into_iter().map(Spanned::into_inner).collect(),
            weight: self.weight,
            checks: self.checks,
        })
    }
}

/// Returns the fixed instances, and the tables that have `srv`. Those that name no servers of their
/// own get `dns_servers`.
pub(super) fn validate(
    tables: Vec<ServiceTable>,
    dns_servers: &[SocketAddr],
    known: &Vocabulary,
) -> Result<(Vec<FixedInstance>, Vec<SrvService>), FileError> {
    let (mut fixed, mut from_dns) = (Vec::new(), Vec::new());
    let (mut ids, mut srv_names) = (BTreeSet::new(), BTreeSet::new());
    for mut table in tables {
        let written = table.name.clone();
        let error = |cause: String| FileError::at(&written, cause);
        let service = lower_case_name(written.get_ref()).map_err(error)?;
        if let Some(srv) = table.srv.take() {
            let table = table.into_srv(&srv, dns_servers, known)?;
            if !srv_names.insert((service, table.id_prefix.clone(), table.name.clone())) {
                return Err(error(format!(
                    "{} already has the instances of {}: give one of the tables an `id`",
                    table.service, table.name
                )));
            }
            from_dns.push(table);
        } else {
            let (name, id, registration) = table.into_fixed(known)?;
            if !ids.insert((service, id.clone())) {
                return Err(error(format!("{name} already has an instance {id:?}")));
            }
            fixed.push((name, id, registration));
        }
    }
    Ok((fixed, from_dns))
}
