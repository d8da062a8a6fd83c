//! `tagway check`: validation with no proxy and no network.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use clap::Args;
use tagway_config::{Config, InstanceTags, Overrides, RoutingSettings, check_job};

use super::show::print;

const MAX_JOB_LEN: u64 = 16 << 20;

#[derive(Args)]
#[group(required = true, multiple = true)]
pub struct CheckArgs {
    /// A config file; its colors and listeners also apply to the tags and the job
    file: Option<PathBuf>,
    /// A tag of one instance; may repeat
    #[arg(long = "tag", value_name = "TAG")]
    tags: Vec<String>,
    /// The output of `nomad job run -output`, or - for standard input
    #[arg(long, value_name = "JOB.json")]
    job: Option<PathBuf>,
}

pub fn run(args: CheckArgs) -> anyhow::Result<()> {
    let mut settings = Config::load(args.file.as_deref(), &Overrides::default())?.routing;
    match &args.file {
        Some(file) => print(format!("{}: ok", file.display()))?,
        None => (settings.known.listeners, settings.known.filters) = (None, None),
    }
    let mut errors = Vec::new();
    if !args.tags.is_empty() {
        errors.extend(tags(&args.tags, &settings)?);
    }
    if let Some(path) = &args.job {
        errors.extend(job(path, &settings).with_context(|| path.display().to_string())?);
    }
    ensure!(errors.is_empty(), errors.join("\nerror: "));
    Ok(())
}

fn tags(tags: &[String], settings: &RoutingSettings) -> anyhow::Result<Vec<String>> {
    let tags = InstanceTags::parse(tags, &settings.known);
    if tags.errors.is_empty() {
        let routes: Vec<_> = tags.routes.iter().map(|r| r.matcher.to_string()).collect();
        let routes = if routes.is_empty() {
            "none".into()
        } else {
            routes.join(", ")
        };
        print(format!("tags: ok (pool: {}; routes: {routes})", tags.pool))?;
    }
    Ok(tags.errors.iter().map(ToString::to_string).collect())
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
    for warning in &report.warnings {
        print(format!("warning: {warning}"))?;
    }
    if report.errors.is_empty() && report.warnings.is_empty() {
        print(format!(
            "job: ok (services routed by tagway: {})",
            report.services
        ))?;
    }
    Ok(report.errors)
}
