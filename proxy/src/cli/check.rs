//! `tagway check`: validation with no proxy and no network.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use clap::{ArgGroup, Args};
use serde::Serialize;
use tagway_config::{Config, Overrides, RoutingSettings, check_job, check_tags};

use super::terminal::print;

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
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Findings {
    /// A line for each input that has no error.
    passed: Vec<String>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

pub fn run(args: CheckArgs) -> anyhow::Result<()> {
    let mut found = Findings::default();
    let finished = examine(&args, &mut found);
    if args.json {
        found
            .errors
            .extend(finished.as_ref().err().map(ToString::to_string));
        print(serde_json::to_string_pretty(&found)?)?;
    } else {
        let warnings = found.warnings.iter().map(|text| format!("warning: {text}"));
        warnings.chain(found.passed).try_for_each(print)?;
    }
    finished?;
    ensure!(found.errors.is_empty(), found.errors.join("\nerror: "));
    Ok(())
}

fn examine(args: &CheckArgs, found: &mut Findings) -> anyhow::Result<()> {
    let mut flags = Overrides::default();
    flags.tags = args.dialects.clone();
    let config = Config::load(args.file.as_deref(), &flags)?;
    found.warnings.extend_from_slice(&config.warnings);
    fixed_instances(&config, found);
    let mut settings = config.routing;
    match &args.file {
        Some(file) if found.errors.is_empty() => {
            found.passed.push(format!("{}: ok", file.display()))
        }
        Some(_) => {}
        None => (settings.known.listeners, settings.known.filters) = (None, None),
    }
    if !args.tags.is_empty() {
        tags(&args.tags, &settings, found);
    }
    if let Some(path) = &args.job {
        job(path, &settings, found).map_err(|cause| anyhow!("{}: {cause:#}", path.display()))?;
    }
    Ok(())
}

/// Loading the file has judged only their native tags.
fn fixed_instances(config: &Config, found: &mut Findings) {
    let instances: Vec<_> = config
        .instances
        .iter()
        .map(|(service, _, registration)| (service.as_str(), registration.tags.as_slice()))
        .collect();
    for ((service, _), checked) in instances
        .iter()
        .zip(check_tags(&instances, &config.routing))
    {
        let at = |text: &String| format!("service {service:?}: {text}");
        found.warnings.extend(checked.warnings.iter().map(at));
        found.errors.extend(checked.errors.iter().map(at));
    }
}

fn tags(tags: &[String], settings: &RoutingSettings, found: &mut Findings) {
    let checked = check_tags(&[("service", tags)], settings).remove(0);
    found.warnings.extend(checked.warnings);
    let tags = checked.read;
    if checked.errors.is_empty() {
        let mut routes: Vec<_> = tags.routes.iter().map(|r| r.matcher.to_string()).collect();
        routes.dedup();
        let routes = if routes.is_empty() {
            "none".into()
        } else {
            routes.join(", ")
        };
        found
            .passed
            .push(format!("tags: ok (pool: {}; routes: {routes})", tags.pool));
    }
    found.errors.extend(checked.errors);
}

fn job(path: &Path, settings: &RoutingSettings, found: &mut Findings) -> anyhow::Result<()> {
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
    if report.errors.is_empty() && report.warnings.is_empty() {
        let services = report.services;
        found
            .passed
            .push(format!("job: ok (services routed by tagway: {services})"));
    }
    found.warnings.extend(report.warnings);
    found.errors.extend(report.errors);
    Ok(())
}
