//! `tagway problems`: lists a running proxy's problems.
//!
//! With `--check`, the exit code says whether there are any, so that a deploy script can stop.

use anyhow::{Context, ensure};
use clap::Args;
use reqwest::Method;
use tagway_config::Problem;

use super::client::{ClientArgs, NOT_TAGWAY};
use super::terminal::table;

#[derive(Args)]
pub struct ProblemsArgs {
    /// Exit with code 3 if there are any problems
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    client: ClientArgs,
}

/// The error of `--check`. It has its own exit code, so that a script can tell problems from a
/// proxy that did not respond.
#[derive(Debug, thiserror::Error)]
#[error("problems found: {0}")]
pub struct ProblemsFound(usize);

impl ProblemsArgs {
    pub async fn run(self) -> anyhow::Result<()> {
        let request = self.client.request(Method::GET, &["v1", "problems"])?;
        let body = self.client.send(request).await?;
        let problems: Vec<Problem> = serde_json::from_str(&body).context(NOT_TAGWAY)?;
        self.client.print_body(&body, render)?;
        ensure!(
            !self.check || problems.is_empty(),
            ProblemsFound(problems.len())
        );
        Ok(())
    }
}

fn render(problems: Vec<Problem>) -> String {
    if problems.is_empty() {
        return "No problems.".into();
    }
    let row = |problem: &Problem| [problem.kind.clone(), problem.to_string()];
    table(["KIND", "PROBLEM"], problems.iter().map(row))
}
