//! `tagway migrate`: reads a live catalog once, and reports the routes that tagway would build.
//!
//! The command uses the same sources and the same model as a running proxy, so the report matches
//! what `tagway run` would do. Nothing is written, and no port is opened.

mod compare;
mod report;
mod text;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use clap::{Arg, Args};
use tagway_config::{Config, Dialect, FabioCommands, Switch, UsersFile, assume_listeners};
use tagway_discovery::{Changes, Feed, Usage};
use tokio::time::timeout;

use super::run::RunArgs;
use super::terminal::print;
use crate::control::Model;
use crate::server::{ConfigSource, Sources};
use report::Report;

/// How long a source may keep failing before the command gives up.
const MAX_FAILURE_DURATION: Duration = Duration::from_secs(3);
/// How long the sources may take to load if none fails.
const LOAD_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(mut_args = hide_if_ignored)]
pub struct MigrateArgs {
    #[command(flatten)]
    run: RunArgs,
    #[command(flatten)]
    compare: compare::CompareArgs,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Print one tagway.toml that says what all the given files and flags say, without tokens
    #[arg(long, conflicts_with_all = ["json", "compare"])]
    print_config: bool,
}

/// Hides the flags of `run` that have no effect here. They are still accepted, so that a command
/// line of `run` can be tried as it is.
fn hide_if_ignored(flag: Arg) -> Arg {
    let ignored = "admin cert_dir secret_prefix state_dir threads fast_path reuse_port register_as upgrade shutdown_delay drain_timeout";
    let hide = ignored.split(' ').any(|id| flag.get_id() == id);
    flag.hide(hide)
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: MigrateArgs) -> anyhow::Result<()> {
    let mut source = args.run.into_source(None);
    if args.print_config {
        return print(Config::print(source.file.as_deref(), &source.flags)?);
    }
    let mut config = source.load()?;
    if source.flags.tags.is_empty() && config.routing.dialects.is_empty() {
        source.flags.tags = Dialect::ALL.map(|dialect| dialect.to_string()).into();
        config = source.load()?;
    }
    ensure!(
        has_routes_to_read(&config),
        "there is no catalog to read: give --consul [URL], --nomad [URL], --traefik-config FILE, --fabio-config FILE, or a --config that names one"
    );
    let (feed, usage) = (Feed::default(), Usage::default());
    let _sources = Sources::start(&read_only(config.clone()), &feed, &usage)?;
    let catalog = load_catalog(&feed).await?;

    let listeners_assumed = source.flags.listen.is_empty()
        && config.foreign_files.is_empty()
        && config.startup.listeners == Config::default().startup.listeners;
    if listeners_assumed {
        config = with_assumed_listeners(&source, &config, &catalog)?;
    }
    let keys = catalog.iter().rev().find_map(|c| c.commands.clone());
    let commands = FabioCommands::parse(&keys.unwrap_or_default(), &config.routing);
    let problems = [feed.problems(), commands.problems().to_vec()].concat();
    let mut model = Model::new(Arc::new(config), usage);
    model.set_fabio_commands(commands);
    catalog.into_iter().for_each(|changes| model.apply(changes));
    // The first build finds the files that tags name, and the second uses their content.
    let config = model.rebuild(Instant::now()).snapshot.config;
    let folders = config.routing.tag_file_dirs.as_deref();
    for (path, content) in UsersFile::read_all(&model.files(), folders) {
        model.set_file(path, content);
    }
    let snapshot = model.rebuild(Instant::now()).snapshot;
    if args.compare.is_requested() {
        return args.compare.run(&snapshot, args.json).await;
    }
    let report = Report::new(&snapshot, problems, &source.flags, listeners_assumed);
    if args.json {
        return print(serde_json::to_string_pretty(&report)?);
    }
    print(text::render(&report))
}

fn has_routes_to_read(config: &Config) -> bool {
    config.startup.consul != Switch::Off
        || config.startup.nomad != Switch::Off
        || !config.instances.is_empty()
        || !config.srv_services.is_empty()
        || !config.routing.routes.is_empty()
        || !config.routing.fabio.commands().is_empty()
        || !config.foreign_files.is_empty()
}

/// Removes the sources' two side effects: writes to the state folder, and health checks of the
/// config file's instances.
fn read_only(mut config: Config) -> Config {
    config.startup.state_dir = None;
    for (.., registration) in &mut config.instances {
        registration.checks.clear();
    }
    for table in &mut config.srv_services {
        table.checks.clear();
    }
    config
}

/// Collects changes until every source has loaded.
async fn load_catalog(feed: &Feed) -> anyhow::Result<Vec<Changes>> {
    let (began, mut catalog) = (Instant::now(), Vec::<Changes>::new());
    loop {
        catalog.extend(timeout(POLL_INTERVAL, feed.changes()).await);
        if catalog.last().is_some_and(|changes| changes.loaded) {
            return Ok(catalog);
        }
        let unloaded: Vec<_> = feed.sources().into_iter().filter(|s| !s.loaded).collect();
        // An unreachable remote datacenter is not fatal: the report lists it as a problem.
        for status in unloaded
            .iter()
            .filter(|s| s.source.remote_datacenter().is_none())
        {
            if let Some((cause, age)) = &status.failure
                && *age >= MAX_FAILURE_DURATION
            {
                bail!("cannot read {}: {cause}", status.source.name());
            }
        }
        if began.elapsed() >= LOAD_TIMEOUT {
            let late = unloaded
                .first()
                .map_or("the instances' host names", |s| s.source.name());
            bail!("cannot read {late}: no full answer in {LOAD_TIMEOUT:?}");
        }
    }
}

/// Loads the config again, with the listeners that the catalog's tags name.
fn with_assumed_listeners(
    source: &ConfigSource,
    config: &Config,
    catalog: &[Changes],
) -> anyhow::Result<Config> {
    let instances = catalog.iter().flat_map(|c| c.instances.values().flatten());
    let tags = instances.map(|instance| instance.tags.as_slice());
    let listeners = assume_listeners(tags, &config.routing);
    Ok(source.load_with_listeners(&listeners)?)
}
