//! `tagway check`: validation with no proxy and no network.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use clap::{ArgGroup, Args};
use tagway_config::{Config, Overrides, RoutingSettings, check_job, check_tags};

use super::show::print;

const MAX_JOB_LEN: u64 = 16 << 20;

#[derive(Args)]
#[command(group = ArgGroup::new("input").args(["file", "tags", "job"]).required(true).multiple(true))]
pub struct CheckArgs {
    /// A config file; its colors and listeners also apply to the tags and the job
    file: Option<PathBuf>,
    /// A tag of one instance; may repeat
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// The output of `nomad job run -output`, or - for standard input
    #[arg(long, value_name = "JOB.json")]
    job: Option<PathBuf>,
    /// Read these proxies' tags too: fabio, traefik or both
    #[arg(long = "tags", env = "TAGWAY_TAGS", value_name = "LIST")]
    dialects: Vec<String>,
}

pub fn run(args: CheckArgs) -> anyhow::Result<()> {
    let mut flags = Overrides::default();
    flags.tags = args.dialects;
    let config = Config::load(args.file.as_deref(), &flags)?;
    let mut errors = fixed_instances(&config)?;
    let mut settings = config.routing;
    match &args.file {
        Some(file) if errors.is_empty() => print(format!("{}: ok", file.display()))?,
        Some(_) => {}
        None => (settings.known.listeners, settings.known.filters) = (None, None),
    }
    if !args.tags.is_empty() {
        errors.extend(tags(&args.tags, &settings)?);
    }
    if let Some(path) = &args.job {
        errors.extend(job(path, &settings).with_context(|| path.display().to_string())?);
    }
    ensure!(errors.is_empty(), errors.join("\nerror: "));
    Ok(())
}

/// Loading the file has judged only their native tags.
fn fixed_instances(config: &Config) -> anyhow::Result<Vec<String>> {
    let instances: Vec<_> = (config.instances.iter())
        .map(|(service, _, registration)| (service.as_str(), registration.tags.as_slice()))
        .collect();
    let mut errors = Vec::new();
    for ((service, _), checked) in (instances.iter()).zip(check_tags(&instances, &config.routing)) {
        let at = |text: &String| format!("service {service:?}: {text}");
        warn(checked.warnings.iter().map(at))?;
        errors.extend(checked.errors.iter().map(at));
    }
    Ok(errors)
}

fn warn(warnings: impl IntoIterator<Item = impl Display>) -> anyhow::Result<()> {
    (warnings.into_iter()).try_for_each(|warning| print(format!("warning: {warning}")))
}

fn tags(tags: &[String], settings: &RoutingSettings) -> anyhow::Result<Vec<String>> {
    let checked = check_tags(&[("service", tags)], settings).remove(0);
    warn(&checked.warnings)?;
    let tags = checked.read;
    if checked.errors.is_empty() {
        let mut routes: Vec<_> = tags.routes.iter().map(|r| r.matcher.to_string()).collect();
        routes.dedup();
        let routes = if routes.is_empty() {
            "none".into()
        } else {
            routes.join(", ")
        };
        print(format!("tags: ok (pool: {}; routes: {routes})", tags.pool))?;
    }
    Ok(checked.errors)
}

fn job(path: &Path, settings: &RoutingSettings) -> anyhow::Result<Vec<String>> {
    let input: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path)?),
    };
    let json = io::read_to_string(input.take(MAX_JOB_LEN + 1))?;
    ensure!(
        json.len() as u64 <= MAX_JOB_LEN,
        "larger than the limit of 16 MiB"
    );
    let report = check_job(&json, settings).map_err(|cause| anyhow!(cause))?;
    warn(&report.warnings)?;
    if report.errors.is_empty() && report.warnings.is_empty() {
        print(format!(
            "job: ok (services routed by tagway: {})",
            report.services
        ))?;
    }
    Ok(report.errors)
}
