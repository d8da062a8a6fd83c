//! Starts the discovery sources that the config asks for, and passes reloads on to them.
//!
//! The server, `tagway migrate` and the simulation all start their sources here. Traffic policy is
//! stored in Consul if that is on, else in Nomad, else in the state folder.

use anyhow::Context;
use tagway_config::{
    Colors, Config, ConnectSelector, Dialect, FabioKeys, FilterDefinition, Switch, TAG_PREFIX,
};
use tagway_discovery::{
    Consul, ConsulSettings, DnsSrv, Feed, LocalPolicy, Nomad, NomadSettings, Registry, Selector,
    SettingError, Usage,
};
use tokio::sync::watch;

use crate::control::PolicyStore;

/// The running sources, with the channels through which a reload reaches them.
pub struct Sources {
    pub registry: Registry,
    pub policy: PolicyStore,
    pub nomad: Option<Nomad>,
    srv: DnsSrv,
    selector: watch::Sender<Selector>,
    connect_selector: watch::Sender<ConnectSelector>,
    fabio_path: watch::Sender<Option<String>>,
    colors: watch::Sender<Colors>,
    feed: Feed,
}

impl Sources {
    /// Starts the sources, with the `CONSUL_*` and `NOMAD_*` variables of the environment.
    pub fn start(config: &Config, feed: &Feed, usage: &Usage) -> anyhow::Result<Self> {
        let startup = &config.startup;
        let consul = |url: Option<&str>| ConsulSettings::from_config(url, &startup.consul_api);
        let nomad = |url: Option<&str>| NomadSettings::from_config(url, &startup.nomad_api);
        Self::start_with(config, feed, usage, consul, nomad)
    }

    /// Like [`Self::start`], but the two functions turn each configured URL into connection
    /// settings.
    pub fn start_with(
        config: &Config,
        feed: &Feed,
        usage: &Usage,
        reach_consul: impl FnOnce(Option<&str>) -> Result<ConsulSettings, SettingError>,
        reach_nomad: impl FnOnce(Option<&str>) -> Result<NomadSettings, SettingError>,
    ) -> anyhow::Result<Self> {
        let startup = &config.startup;
        let state_dir = startup.state_dir.as_deref();
        feed.prepare_for_outages(startup.hold_grace, state_dir);
        feed.notice_unread_tags(&config.routing);
        let selector = watch::Sender::new(selector(config));
        let connect_selector = watch::Sender::new(ConnectSelector::new(&config.routing));
        let fabio_path = watch::Sender::new(fabio_path(config));
        let colors = watch::Sender::new(config.routing.known.colors.clone());
        let nomad = match &startup.nomad {
            Switch::Off => None,
            Switch::On(url) => {
                let mut settings = reach_nomad(url.as_deref()).context("cannot use Nomad")?;
                settings.namespaces = startup.nomad_namespaces.clone();
                settings.policy_prefix =
                    (startup.consul == Switch::Off).then(|| startup.kv_prefix.clone());
                Some(
                    Nomad::start(settings, feed, selector.subscribe())
                        .context("cannot use Nomad")?,
                )
            }
        };
        let policy = match &startup.consul {
            Switch::Off => match nomad.clone() {
                Some(nomad) => PolicyStore::Nomad(nomad),
                None => PolicyStore::Local(LocalPolicy::start_with_colors(
                    feed,
                    state_dir,
                    colors.subscribe(),
                )),
            },
            Switch::On(url) => {
                let mut settings = reach_consul(url.as_deref()).context("cannot use Consul")?;
                settings.kv_prefix = startup.kv_prefix.clone();
                settings.max_connections = startup.consul_connections;
                settings.fabio_path = fabio_path.subscribe();
                settings.connect_selector = connect_selector.subscribe();
                settings.tagged_address = startup.consul_tagged_address.clone();
                settings.failover = startup.failover.clone();
                let consul = Consul::start(settings, feed, selector.subscribe(), usage.clone());
                PolicyStore::Consul(consul.context("cannot use Consul")?)
            }
        };
        feed.set_config_commands(fabio_commands(config));
        Ok(Self {
            registry: Registry::start(feed, state_dir, config.instances.clone()),
            policy,
            nomad,
            srv: DnsSrv::start(feed, &config.srv_services),
            selector,
            connect_selector,
            fabio_path,
            colors,
            feed: feed.clone(),
        })
    }

    /// Looks up a reloaded config's new SRV names, so that its routes come with their instances.
    pub async fn prepare(&self, config: &Config) {
        self.srv.prepare(&config.srv_services).await;
    }

    /// Applies a reloaded config.
    pub fn configure(&self, config: &Config) {
        self.feed.notice_unread_tags(&config.routing);
        // In this order, a service that moves between `address` and `srv` always has an instance.
        self.srv.update(&config.srv_services);
        self.registry.set_fixed(config.instances.clone());
        self.srv.retain(&config.srv_services);
        self.feed.set_config_commands(fabio_commands(config));
        self.fabio_path.send_replace(fabio_path(config));
        self.colors
            .send_replace(config.routing.known.colors.clone());
        self.selector.send_replace(selector(config));
        // A change has every service read again, so a reload that changes nothing here sends none.
        let connect_selector = ConnectSelector::new(&config.routing);
        if *self.connect_selector.borrow() != connect_selector {
            self.connect_selector.send_replace(connect_selector);
        }
    }
}

/// Returns the KV path of Fabio's route commands, if Fabio's dialect is on.
fn fabio_path(config: &Config) -> Option<String> {
    if !config.routing.dialects.contains(&Dialect::Fabio) {
        return None;
    }
    config.routing.fabio.kv_path().map(String::from)
}

/// Returns the route commands in the config, if Fabio's dialect is on.
fn fabio_commands(config: &Config) -> FabioKeys {
    if !config.routing.dialects.contains(&Dialect::Fabio) {
        return FabioKeys::new();
    }
    config.routing.fabio.commands()
}

/// Returns the service names and tags that make a service worth watching.
fn selector(config: &Config) -> Selector {
    let routing = &config.routing;
    let prefixes = routing.dialects.iter().map(|dialect| match dialect {
        Dialect::Traefik if routing.traefik.exposed_by_default => String::new(),
        dialect => dialect.prefix(routing),
    });
    let color_routes_tag = routing.color_routes.then(|| "http".to_owned());
    let definitions = config.filter_definitions.values();
    let page_services = definitions.filter_map(|definition| match definition {
        FilterDefinition::Errors(errors) => Some(&errors.service),
        _ => None,
    });
    let names = routing.routes.keys().chain(page_services);
    Selector {
        names: names.cloned().collect(),
        tags: color_routes_tag.into_iter().collect(),
        tag_prefixes: prefixes.chain([TAG_PREFIX.to_owned()]).collect(),
    }
}
