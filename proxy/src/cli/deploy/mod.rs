//! `tagway deploy`: checks a Nomad job, runs it, and follows that version to its verdict.
//!
//! `job_file.rs` reads the job, `follower.rs` polls Nomad and tagway, `status.rs` draws conclusions
//! from one poll, and `display.rs` shows them. `tagway rollout wait` and `--watch` use the last
//! three too.

mod display;
mod follower;
mod hcl;
mod job_file;
mod status;
mod wait_limit;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::Args;
use tagway_config::parse_duration;
use tagway_discovery::{JobError, NomadJobs, NomadSettings};

pub use display::warn;
pub use follower::{Follower, Source};
pub use wait_limit::{Outage, WaitLimit};

use super::check::check_job_to_run;
use super::client::ClientArgs;
use display::Display;
use job_file::{JobFile, Variables};

#[derive(Args)]
pub struct DeployArgs {
    /// The job, in HCL or JSON, or - for standard input
    #[arg(value_name = "JOBFILE")]
    file: PathBuf,
    #[command(flatten)]
    variables: Variables,
    /// Stop waiting after this long, and exit 1; the deployment goes on
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// The proxy's config file, whose colors, listeners and filters the job is checked against
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Also check tags written for other proxies: fabio, traefik or fabio,traefik
    #[arg(long = "tags", env = "TAGWAY_TAGS", value_name = "LIST")]
    dialects: Vec<String>,
    #[command(flatten)]
    client: ClientArgs,
}

impl DeployArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let settings = NomadSettings::from_env(None)?;
        let not_run = || format!("{} was not run", self.file.display());
        let file = self.checked_job(&settings).await.with_context(not_run)?;
        let jobs = NomadJobs::for_job(settings, &file.job)?;

        // From here on, Ctrl-C leaves a job running, and must say so.
        let wait_limit = WaitLimit::new(self.timeout)?;
        let submitted = match jobs.run(&file.job, &file.submission).await {
            Ok(submitted) => submitted,
            Err(JobError::Unavailable(cause)) => {
                bail!("{cause}\nhint: the job may not have been run; it is safe to deploy it again")
            }
            Err(refusal) => return Err(refusal).with_context(not_run),
        };
        if !submitted.warnings.is_empty() {
            let words = Vec::from_iter(submitted.warnings.split_whitespace());
            warn(&format!("Nomad says: {}", words.join(" ")));
        }
        if submitted.is_unchanged {
            let job = &submitted.target.job;
            let line = format!("{job} is unchanged, so the verdict is that of its present version");
            Display::new(self.client.json).say(&line)?;
        }
        let follower = Follower::new(&self.client, Source::Nomad(jobs), submitted.target);
        follower.follow(wait_limit).await
    }

    async fn checked_job(&self, settings: &NomadSettings) -> anyhow::Result<JobFile> {
        let parser = NomadJobs::new(settings.clone())?;
        let file = JobFile::read(&self.file, &self.variables, &parser).await?;
        let json = file.job.to_string();
        let report = check_job_to_run(&json, self.config.as_deref(), &self.dialects)?;
        for warning in &report.warnings {
            warn(warning);
        }
        if !report.errors.is_empty() {
            bail!(report.errors.join("\nerror: "));
        }
        Ok(file)
    }
}
