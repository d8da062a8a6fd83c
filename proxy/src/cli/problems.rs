//! `tagway problems`: lists a running proxy's problems.
//!
//! With `--check`, the exit code says whether there are any, so that a deploy script can stop.

use anyhow::{Context, ensure};
use clap::Args;
use reqwest::Method;

use super::client::{ClientArgs, NOT_TAGWAY};
use super::terminal::{table, whole_seconds};
use crate::history::ProblemView;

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
        let problems: Vec<ProblemView> = serde_json::from_str(&body).context(NOT_TAGWAY)?;
        self.client.print_body(&body, render)?;
        ensure!(
            !self.check || problems.is_empty(),
            ProblemsFound(problems.len())
        );
        Ok(())
    }
}

fn render(problems: Vec<ProblemView>) -> String {
    if problems.is_empty() {
        return "No problems.".into();
    }
    let row = |ProblemView { problem, since }: &ProblemView| {
        [
            problem.kind.clone(),
            whole_seconds(since),
            problem.to_string(),
        ]
    };
    table(["KIND", "SINCE", "PROBLEM"], problems.iter().map(row))
}
