//! `tagway check`: validates a config file, tags or a Nomad job, with no proxy and no network.
//!
//! The findings of all inputs are collected first, and then printed as text or JSON.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{anyhow, ensure};
use clap::{Arg, ArgGroup, Args, Command, FromArgMatches};
use serde::Serialize;
use tagway_config::{
    Config, FabioCommands, JobReport, RoutingSettings, Secret, check_job, check_tags,
};

use super::run::RunArgs;
use super::terminal::print;
use crate::server::ConfigSource;

const MAX_JOB_LEN: u64 = 16 << 20;

#[derive(Args)]
#[command(group = ArgGroup::new("input").args(["file", "tag", "job", "config", "traefik_config", "fabio_config"]).required(true).multiple(true))]
#[command(mut_args = adapt_run_flag)]
pub struct CheckArgs {
    /// A config file to check; its colors and listeners also apply to --tag and --job
    file: Option<PathBuf>,
    /// A tag to check; repeat the flag for each tag of the same instance
    #[arg(long, value_name = "TAG")]
    tag: Vec<String>,
    /// A job to check: a file with the output of `nomad job run -output`, or - for standard input
    #[arg(long, value_name = "JOB.json")]
    job: Option<PathBuf>,
    #[command(flatten)]
    run: RunArgs,
    /// Print JSON, for scripts
    #[arg(long)]
    json: bool,
}

/// Every flag of `run` is accepted, so that its command line can be checked as it is. The help
/// shows only those that a check commonly needs.
fn adapt_run_flag(flag: Arg) -> Arg {
    let shown = "file tag job json config traefik_config fabio_config tags listen listen_tls listen_tcp listen_udp cert_dir";
    let hide = !shown.split(' ').any(|id| flag.get_id() == id);
    // Where checks run, TAGWAY_ADMIN is commonly a client's URL of a remote proxy.
    if flag.get_id() == "admin" {
        return flag.env(None::<&str>).hide(true);
    }
    flag.hide(hide)
}

/// Returns what `run` would load from. `file` takes the place of `--config`.
fn config_source(run: RunArgs, file: Option<PathBuf>) -> ConfigSource {
    let mut source = run.into_source(None);
    source.file = file.or(source.file);
    // TAGWAY_TOKEN is left out, since it is commonly a client's token too.
    let token = std::env::var("TAGWAY_ADMIN_TOKEN").unwrap_or_default();
    source.flags.admin_token = Secret::new(&token);
    source
}

/// The result of a check, and the document that `--json` prints.
#[derive(Default, Serialize)]
struct Findings {
    /// A line for each input that has no error.
    passed: Vec<String>,
    warnings: Vec<String>,
    errors: Vec<String>,
}

pub fn run(args: CheckArgs) -> anyhow::Result<()> {
    let mut findings = Findings::default();
    let source = config_source(args.run, args.file);
    let result = check_inputs(&source, &args.tag, args.job.as_deref(), &mut findings);
    if args.json {
        findings
            .errors
            .extend(result.as_ref().err().map(ToString::to_string));
        print(serde_json::to_string_pretty(&findings)?)?;
    } else {
        let warnings = findings
            .warnings
            .iter()
            .map(|text| format!("warning: {text}"));
        warnings.chain(findings.passed).try_for_each(print)?;
    }
    result?;
    ensure!(
        findings.errors.is_empty(),
        findings.errors.join("\nerror: ")
    );
    Ok(())
}

fn check_inputs(
    source: &ConfigSource,
    tags: &[String],
    job: Option<&Path>,
    findings: &mut Findings,
) -> anyhow::Result<()> {
    let config = source.load()?;
    findings
        .warnings
        .extend(config.findings.iter().map(ToString::to_string));
    findings.warnings.extend_from_slice(&config.warnings);
    findings
        .warnings
        .extend_from_slice(&config.error_pages.warnings);
    let authorities = config.acme.iter().flat_map(|acme| acme.authorities());
    let program_errors = authorities.filter_map(|it| it.dns.as_ref()?.program_error());
    findings.errors.extend(program_errors);
    findings.errors.dedup();
    check_config_instances(&config, findings);
    check_route_commands(&config.routing, findings);
    if findings.errors.is_empty() {
        let foreign = config.foreign_files.iter().map(|(_, file)| file);
        for file in source.file.iter().chain(foreign) {
            findings.passed.push(format!("{}: ok", file.display()));
        }
    }
    let settings = settings_for_tags(config, source.file.as_deref());
    if !tags.is_empty() {
        check_tag_flags(tags, &settings, findings);
    }
    if let Some(path) = job {
        check_job_file(path, &settings, findings)
            .map_err(|cause| anyhow!("{}: {cause:#}", path.display()))?;
    }
    Ok(())
}

fn settings_for_tags(config: Config, file: Option<&Path>) -> RoutingSettings {
    let mut settings = config.routing;
    if file.is_none() && config.foreign_files.is_empty() {
        // Without a config file, a tag may name any listener and any filter.
        settings.known.listeners = None;
        settings.known.filters = None;
    }
    settings
}

/// Checks a job for `tagway deploy`, as `--job` does.
pub fn check_job_to_run(
    json: &str,
    file: Option<&Path>,
    dialects: &[String],
) -> anyhow::Result<JobReport> {
    // An empty command line leaves the variables of `run`.
    let command = RunArgs::augment_args(Command::new("run")).mut_args(adapt_run_flag);
    let variables = RunArgs::from_arg_matches(&command.try_get_matches_from(["run"])?)?;
    let mut source = config_source(variables, None);
    source.file = file.map(Path::to_owned);
    source.flags.tags = dialects.to_vec();
    let settings = settings_for_tags(source.load()?, source.file.as_deref());
    check_job(json, &settings).map_err(|cause| anyhow!(cause))
}

/// Reads a file, or standard input for `-`.
pub fn read_job_file(path: &Path) -> anyhow::Result<String> {
    let input: Box<dyn Read> = match path.to_str() {
        Some("-") => Box::new(io::stdin()),
        _ => Box::new(File::open(path)?),
    };
    let text = io::read_to_string(input.take(MAX_JOB_LEN + 1))?;
    ensure!(
        text.len() as u64 <= MAX_JOB_LEN,
        "larger than the limit of 16 MiB"
    );
    Ok(text)
}

/// Checks all tags of the config file's instances. Loading the file has checked only native tags.
fn check_config_instances(config: &Config, findings: &mut Findings) {
    check_traefik_files(config, findings);
    let instances: Vec<_> = config
        .instances
        .iter()
        .map(|(service, _, registration)| (service.as_str(), registration.tags.as_slice()))
        .collect();
    for ((service, _), checked) in instances
        .iter()
        .zip(check_tags(&instances, &config.routing))
    {
        let with_service = |text: &String| format!("service {service:?}: {text}");
        findings
            .warnings
            .extend(checked.warnings.iter().map(with_service));
        findings
            .errors
            .extend(checked.errors.iter().map(with_service));
    }
}

/// Checks the routers, middlewares and services of Traefik's dynamic files.
fn check_traefik_files(config: &Config, findings: &mut Findings) {
    let read = tagway_config::FileRoutes::check(&config.routing);
    findings.errors.extend(read.errors);
    let undefined = read.undefined.iter();
    let undefined = undefined.map(|text| format!("{text}; all is well if a job defines it"));
    let warnings = undefined.chain(read.unsupported).chain(read.differences);
    findings.warnings.extend(warnings);
}

/// Checks Fabio's route commands in the config. `tagway run` lists their faults as problems.
fn check_route_commands(settings: &RoutingSettings, findings: &mut Findings) {
    for problem in FabioCommands::parse(&settings.fabio.commands(), settings).problems() {
        let list = match problem.kind.as_str() {
            "bad-command" => &mut findings.errors,
            _ => &mut findings.warnings,
        };
        list.push(problem.to_string());
    }
}

fn check_tag_flags(tags: &[String], settings: &RoutingSettings, findings: &mut Findings) {
    let checked = check_tags(&[("service", tags)], settings).remove(0);
    findings.warnings.extend(checked.warnings);
    let tags = checked.read;
    if checked.errors.is_empty() {
        let mut routes: Vec<_> = tags.routes.iter().map(|r| r.matcher.to_string()).collect();
        routes.dedup();
        let routes = if routes.is_empty() {
            "none".into()
        } else {
            routes.join(", ")
        };
        findings
            .passed
            .push(format!("tags: ok (pool: {}; routes: {routes})", tags.pool));
    }
    findings.errors.extend(checked.errors);
}

fn check_job_file(
    path: &Path,
    settings: &RoutingSettings,
    findings: &mut Findings,
) -> anyhow::Result<()> {
    let json = read_job_file(path)?;
    let report = check_job(&json, settings).map_err(|cause| anyhow!(cause))?;
    if report.errors.is_empty() && report.warnings.is_empty() {
        let services = report.services;
        findings
            .passed
            .push(format!("job: ok (services routed by tagway: {services})"));
    }
    findings.warnings.extend(report.warnings);
    findings.errors.extend(report.errors);
    Ok(())
}
