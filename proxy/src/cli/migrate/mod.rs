//! `tagway migrate`: reads the catalog once, and says what tagway would make of it.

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

/// How long a source may go on failing, and how long it may take if it does not fail.
const FAILING_TOO_LONG: Duration = Duration::from_secs(3);
const LOADING_TOO_LONG: Duration = Duration::from_secs(30);
const LOOK_AT_SOURCES: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(mut_args = hide_if_ignored)]
pub struct MigrateArgs {
    #[command(flatten)]
    run: RunArgs,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

/// They are accepted, so that the command line of `run` can be tried as it is.
fn hide_if_ignored(flag: Arg) -> Arg {
    let ignored = "admin cert_dir secret_prefix state_dir threads fast_path reuse_port register_as upgrade shutdown_delay drain_timeout";
    let hide = ignored.split(' ').any(|id| flag.get_id() == id);
    flag.hide(hide)
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: MigrateArgs) -> anyhow::Result<()> {
    let mut source = args.run.into_source(None);
    let mut config = source.load()?;
    ensure!(
        config.startup.consul != Switch::Off
            || config.startup.nomad != Switch::Off
            || !config.instances.is_empty(),
        "there is no catalog to read: give --consul [URL], --nomad [URL], or a --config that names one"
    );
    if source.flags.tags.is_empty() && config.routing.dialects.is_empty() {
        source.flags.tags = Dialect::ALL.map(|dialect| dialect.to_string()).into();
        config = source.load()?;
    }
    let (feed, usage) = (Feed::default(), Usage::default());
    let _sources = Sources::start(&read_only(config.clone()), &feed, &usage)?;
    let catalog = load(&feed).await?;

    let assumed = source.flags.listen.is_empty()
        && config.startup.listeners == Config::default().startup.listeners;
    if assumed {
        config = with_assumed_listeners(&source, &config, &catalog)?;
    }
    let keys = catalog.iter().rev().find_map(|c| c.commands.clone());
    let commands = FabioCommands::parse(&keys.unwrap_or_default(), &config.routing);
    let problems = [feed.problems(), commands.problems().to_vec()].concat();
    let mut model = Model::new(Arc::new(config), usage);
    model.set_fabio_commands(commands);
    catalog.into_iter().for_each(|changes| model.apply(changes));
    let config = model.rebuild(Instant::now()).snapshot.config;
    let folders = config.routing.tag_file_dirs.as_deref();
    for (path, content) in UsersFile::read_all(&model.files(), folders) {
        model.set_file(path, content);
    }
    let snapshot = model.rebuild(Instant::now()).snapshot;
    let report = Report::new(&snapshot, problems, assumed);
    print(match args.json {
        true => serde_json::to_string_pretty(&report)?,
        false => text::render(&report),
    })
}

/// Sources write only to the state folder, and probe only the config file's instances.
fn read_only(mut config: Config) -> Config {
    config.startup.state_dir = None;
    for (.., registration) in &mut config.instances {
        registration.checks.clear();
    }
    config
}

async fn load(feed: &Feed) -> anyhow::Result<Vec<Changes>> {
    let (began, mut catalog) = (Instant::now(), Vec::<Changes>::new());
    loop {
        catalog.extend(timeout(LOOK_AT_SOURCES, feed.changes()).await);
        if catalog.last().is_some_and(|changes| changes.loaded) {
            return Ok(catalog);
        }
        let unloaded: Vec<_> = feed.sources().into_iter().filter(|s| !s.loaded).collect();
        // Another datacenter that is out of reach is a problem in the report.
        for status in unloaded
            .iter()
            .filter(|s| s.source.remote_datacenter().is_none())
        {
            if let Some((cause, age)) = &status.failure
                && *age >= FAILING_TOO_LONG
            {
                bail!("cannot read {}: {cause}", status.source.name());
            }
        }
        if began.elapsed() >= LOADING_TOO_LONG {
            let late = unloaded
                .first()
                .map_or("the instances' host names", |s| s.source.name());
            bail!("cannot read {late}: no full answer in {LOADING_TOO_LONG:?}");
        }
    }
}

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
