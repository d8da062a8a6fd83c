//! Validates the config file's tables that refer to other settings.
//!
//! These are `[[route]]`, `[[clash]]`, `[filter.NAME]`, `[listener_filters]` and
//! `[proxy_protocol]`. Their keys keep their positions, so that an error can point at its line.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Deserialize;
use toml::{Spanned, Value};

use super::error::FileError;
use crate::filter::chain;
use crate::route::port_of;
use crate::text::{canonical_name, closest, unknown_name_error};
use crate::{
    Action, ClashRule, Colors, ConfigRoute, FilterDefinition, FilterRef, FilterSpec, Matcher,
    Networks, RouteSpec, Vocabulary, check_name,
};

/// A `[[route]]` table. The keys are `match`, `service` or `services`, and the options of a route
/// tag.
pub(super) type RouteTable = BTreeMap<Spanned<String>, Spanned<Value>>;

/// Compiles the `[[route]]` tables, and groups them by service.
pub(super) fn routes(
    tables: &[Spanned<RouteTable>],
    known: &Vocabulary,
    default_listeners: &[String],
) -> Result<BTreeMap<String, Vec<ConfigRoute>>, FileError> {
    let mut routes = BTreeMap::<String, Vec<ConfigRoute>>::new();
    let mut seen = BTreeSet::new();
    for table in tables {
        let (spec, services) = route(table, known)?;
        for listener in BTreeSet::from_iter(spec.listeners_or(default_listeners)) {
            if !seen.insert((spec.matcher.clone(), listener.clone())) {
                let cause = format!(
                    "an earlier [[route]] matches the same requests on the listener {listener}: list `services` in one, or give each its own `listener`"
                );
                return Err(FileError::at(table, cause));
            }
        }
        for (service, weight) in services {
            let spec = spec.clone();
            routes
                .entry(service)
                .or_default()
                .push(ConfigRoute { spec, weight });
        }
    }
    Ok(routes)
}

/// Compiles one `[[route]]` table to its route, and its services with their weights.
fn route(
    table: &Spanned<RouteTable>,
    known: &Vocabulary,
) -> Result<(RouteSpec, Vec<(String, f64)>), FileError> {
    const OWN_KEYS: [&str; 4] = ["match", "service", "services", "dashboard"];
    let mut spec = RouteSpec::default();
    let mut target = None;
    let mut services = Vec::new();
    let mut is_dashboard = false;
    for (key, value) in table.get_ref() {
        let name = canonical_name(key.get_ref());
        let result = match (name.as_str(), value.get_ref()) {
            ("match", Value::String(text)) => {
                Matcher::parse(text).map(|matcher| target = Some((matcher, port_of(text))))
            }
            ("match", _) => Err("write match = \"HOST/PATH\"".into()),
            ("service" | "services", _) if !services.is_empty() => {
                Err("give `service` or `services`, not both".into())
            }
            ("service" | "services", value) => weighted_services(value).map(|s| services = s),
            ("dashboard", value) => value
                .as_bool()
                .map(|flag| is_dashboard = flag)
                .ok_or_else(|| "write dashboard = true".to_owned()),
            ("path", _) => Err("the path is part of match = \"HOST/PATH\"".into()),
            (name, _) if closest(name, &OWN_KEYS).is_some() => {
                Err(unknown_name_error("key", name, &OWN_KEYS))
            }
            (name, value) => set_option(&mut spec, name, value, known),
        };
        result.map_err(|cause| FileError::at(key, cause))?;
    }
    let (target, port) =
        target.ok_or_else(|| FileError::at(table, "a route needs match = \"HOST/PATH\""))?;
    spec.matcher.host = target.host;
    spec.matcher.path = target.path;
    spec.matcher.tcp = target.tcp;
    spec.complete(port, known)
        .map_err(|cause| FileError::at(table, cause))?;
    spec.origin = format!("[[route]] {}", spec.matcher);
    if is_dashboard {
        lead_to_dashboard(&mut spec, &services, known).map_err(|e| FileError::at(table, e))?;
    }
    if services.is_empty() {
        if spec.action == Action::Forward {
            let cause = "a route needs `service`, `services`, `redirect` or `respond`";
            return Err(FileError::at(table, cause));
        }
        services.push((String::new(), 1.0));
    }
    Ok((spec, services))
}

/// Completes a route with `dashboard = true`.
fn lead_to_dashboard(
    spec: &mut RouteSpec,
    services: &[(String, f64)],
    known: &Vocabulary,
) -> Result<(), String> {
    if !services.is_empty()
        || spec.action != Action::Forward
        || spec.forwarding != crate::Forwarding::default()
    {
        return Err(
            "a route to the dashboard takes only `match`, `listener`, conditions and filters"
                .into(),
        );
    }
    if !spec.keeps_strangers_out(known) {
        return Err("a route to the dashboard needs a guard: give it `allow`, or `use` with a filter of the type allow, basic_auth or forward_auth".into());
    }
    let prefix = spec.matcher.path.clone();
    spec.serve_dashboard(&prefix)
}

/// Applies one route option. A list repeats `if-header` and `if-cookie`, and is joined with commas
/// for the other options.
fn set_option(
    spec: &mut RouteSpec,
    name: &str,
    value: &Value,
    known: &Vocabulary,
) -> Result<(), String> {
    let text = |value: &Value| match value {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(number) => Ok(number.to_string()),
        Value::Boolean(flag) if matches!(name, "tls-verify" | "end-tls" | "connect") => {
            Ok(flag.to_string())
        }
        _ => Err(format!("`{name}` takes text in quotes")),
    };
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    let items: Vec<String> = items.iter().map(text).collect::<Result<_, _>>()?;
    match name {
        "if-header" | "if-cookie" => items
            .iter()
            .try_for_each(|item| spec.set(name, item, known)),
        _ => spec.set(name, &items.join(","), known),
    }
}

fn weighted_services(value: &Value) -> Result<Vec<(String, f64)>, String> {
    let weighted = |name: &str, weight: &Value| {
        let weight = weight
            .as_float()
            .or(weight.as_integer().map(|whole| whole as f64))
            .filter(|weight| (0.0..=1e6).contains(weight))
            .ok_or_else(|| format!("the weight of {name:?} must be from 0 to 1000000"))?;
        Ok((lower_case_name(name)?, weight))
    };
    let services: Vec<_> = match value {
        Value::String(name) => vec![(lower_case_name(name)?, 1.0)],
        Value::Table(weights) => weights
            .iter()
            .map(|(name, weight)| weighted(name, weight))
            .collect::<Result<_, String>>()?,
        _ => return Err("write service = \"shop\" or services = { shop = 90, new = 10 }".into()),
    };
    if services.iter().all(|(_, weight)| *weight == 0.0) {
        return Err("one service needs a weight above 0".into());
    }
    Ok(services)
}

pub(super) fn lower_case_name(name: &str) -> Result<String, String> {
    let name = name.trim().to_ascii_lowercase();
    check_name(&name).map(|()| name)
}

/// A `[[clash]]` table.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ClashTable {
    /// The `HOST/PATH` that several services declare.
    #[serde(rename = "match")]
    #[schemars(with = "String")]
    target: Spanned<String>,
    /// The service that gets the route.
    owner: Option<String>,
    /// Share the route equally between the services, in place of naming an owner.
    #[serde(default)]
    share: bool,
}

impl ClashTable {
    pub fn validate(&self) -> Result<(Matcher, ClashRule), FileError> {
        let rule = match (&self.owner, self.share) {
            (Some(owner), false) => lower_case_name(owner).map(ClashRule::Owner),
            (None, true) => Ok(ClashRule::Share),
            _ => Err(
                "a [[clash]] table needs either an `owner` or `share = true`, but not both".into(),
            ),
        };
        rule.and_then(|rule| Ok((Matcher::parse(self.target.get_ref())?, rule)))
            .map_err(|cause| FileError::at(&self.target, cause))
    }
}

/// The `[filter.NAME]` tables, by name.
pub(super) type FilterTables = BTreeMap<Spanned<String>, FilterDefinition>;
/// The `[listener_filters]` table: the names of filters, by listener.
pub(super) type ListenerFilters = BTreeMap<Spanned<String>, Vec<Spanned<String>>>;

pub(super) fn filters(
    tables: &FilterTables,
    colors: &Colors,
) -> Result<BTreeMap<String, FilterDefinition>, FileError> {
    let mut filters = BTreeMap::new();
    for (key, spec) in tables {
        let error = |cause| FileError::at(key, cause);
        let name = lower_case_name(key.get_ref()).map_err(error)?;
        spec.validate(colors).map_err(error)?;
        let spec = spec.clone().named(&name);
        if filters.insert(name, spec).is_some() {
            let cause = "another filter has this name, in another letter case";
            return Err(FileError::at(key, cause));
        }
    }
    for key in tables.keys() {
        let error = |cause| FileError::at(key, cause);
        let name = lower_case_name(key.get_ref()).map_err(error)?;
        chain::members(&name, &filters).map_err(error)?;
    }
    Ok(filters)
}

/// The members of each chain. [`filters`] has checked that they exist.
pub(super) fn chains(
    filters: &BTreeMap<String, FilterDefinition>,
) -> BTreeMap<String, Vec<String>> {
    let chains = filters.iter();
    chains
        .filter(|(_, filter)| matches!(filter, FilterDefinition::Chain(_)))
        .filter_map(|(name, _)| Some((name.clone(), chain::members(name, filters).ok()?)))
        .collect()
}

/// The filters that are of a kind that [`FilterSpec`] has.
pub(super) fn filter_specs(
    filters: &BTreeMap<String, FilterDefinition>,
) -> BTreeMap<String, FilterSpec> {
    let filters = filters.iter();
    filters
        .filter_map(|(name, filter)| Some((name.clone(), filter.spec()?.clone())))
        .collect()
}

pub(super) fn listener_filters(
    table: &ListenerFilters,
    known: &Vocabulary,
) -> Result<BTreeMap<String, Vec<FilterRef>>, FileError> {
    let mut filters = BTreeMap::<String, Vec<FilterRef>>::new();
    for (key, names) in table {
        let listener = known
            .listener(key.get_ref())
            .map_err(|cause| FileError::at(key, cause))?;
        for name in names {
            let named = known
                .expand_filter(name.get_ref())
                .map_err(|cause| FileError::at(name, cause))?;
            filters.entry(listener.clone()).or_default().extend(named);
        }
    }
    Ok(filters)
}

/// The `[proxy_protocol]` table: the networks that send a PROXY header, by listener.
pub(super) type ProxyProtocolTable = BTreeMap<Spanned<String>, Networks>;

pub(super) fn proxy_protocol(
    table: ProxyProtocolTable,
    known: &Vocabulary,
) -> Result<BTreeMap<String, Networks>, FileError> {
    let entry = |(key, senders): (Spanned<String>, Networks)| {
        let listener = known.listener(key.get_ref());
        let listener = listener.map_err(|cause| FileError::at(&key, cause))?;
        if known.sockets.iter().any(|it| it.udp && it.name == listener) {
            return Err(FileError::at(&key, "a UDP listener reads no PROXY header"));
        }
        Ok((listener, senders))
    };
    table.into_iter().map(entry).collect()
}
