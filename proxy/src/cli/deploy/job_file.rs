//! Reads a job file and its variables as `nomad job run` does, and has Nomad parse it.
//!
//! Nomad's API takes all variables as one file, and reads no files itself. So the values are merged
//! here, and the text of each `file("PATH")` is put in its place.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use clap::Args;
use serde_json::{Map, Value, json};
use tagway_config::closest;
use tagway_discovery::{JobError, NomadJobs};

use super::hcl::{self, Syntax};
use crate::cli::check::read_job_file;

#[derive(Args)]
pub struct Variables {
    /// Set one of the job's variables; this outranks --var-file, which outranks NOMAD_VAR_NAME
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = parse_assignment)]
    flags: Vec<(String, String)>,
    /// A file of variables, in HCL or JSON; a later file outranks an earlier one
    #[arg(long = "var-file", value_name = "FILE")]
    files: Vec<PathBuf>,
}

fn parse_assignment(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

/// A job in the form that Nomad's API takes.
pub struct JobFile {
    pub job: Value,
    /// The source, for Nomad's web UI.
    pub submission: Value,
}

impl JobFile {
    pub async fn read(
        path: &Path,
        variables: &Variables,
        nomad: &NomadJobs,
    ) -> anyhow::Result<Self> {
        let source = read_text(path)?;
        if is_json(&source) {
            ensure!(
                variables.flags.is_empty() && variables.files.is_empty(),
                "a job in JSON has no variables, so leave out --var and --var-file"
            );
            return Self::from_json(&source);
        }
        let values = variables.merged(&source)?;
        let inlined = hcl::inline_files(&source, |path| {
            read_job_file(Path::new(path)).with_context(|| format!("file({path:?})"))
        })?;
        let job = match nomad.parse(&inlined, &values).await {
            Err(JobError::Refused(cause)) if inlined.contains("file(") => bail!(
                "{cause}\nhint: only file(\"PATH\") is read here; for other uses of files, run `nomad job run -output JOBFILE | tagway deploy -`"
            ),
            parsed => parsed?,
        };
        let submission = json!({"Source": source, "Format": "hcl2", "Variables": values});
        Ok(Self { job, submission })
    }

    fn from_json(source: &str) -> anyhow::Result<Self> {
        let document: Value = serde_json::from_str(source).context("it is not valid JSON")?;
        let job = document.get("Job").unwrap_or(&document).clone();
        ensure!(job["ID"].is_string(), "the job has no \"ID\"");
        let submission = json!({"Source": source, "Format": "json"});
        Ok(Self { job, submission })
    }
}

impl Variables {
    /// One variable file with the value that counts for each of the job's variables.
    fn merged(&self, job: &str) -> anyhow::Result<String> {
        let declared = hcl::declared_variables(job);
        let expression = |syntax, text: &str| match syntax {
            Syntax::Text => hcl::literal(&text.into()),
            Syntax::Expression => text.to_owned(),
        };
        let mut values = BTreeMap::new();
        for (name, syntax) in &declared {
            if let Ok(text) = std::env::var(format!("NOMAD_VAR_{name}")) {
                values.insert((*name).to_owned(), expression(*syntax, &text));
            }
        }
        for path in &self.files {
            values.extend(read_variable_file(path).with_context(|| path.display().to_string())?);
        }
        for (name, text) in &self.flags {
            // Nomad's API ignores an unknown variable, so a typo would deploy the default.
            let Some(syntax) = declared.get(name.as_str()) else {
                let names = Vec::from_iter(declared.keys().copied());
                let hint = closest(name, &names).map(|it| format!("; did you mean `{it}`?"));
                bail!(
                    "the job has no variable {name:?}{}",
                    hint.unwrap_or_default()
                );
            };
            values.insert(name.clone(), expression(*syntax, text));
        }
        // A file may be shared among jobs, and Nomad shows these values to all who read this one.
        values.retain(|name, _| declared.contains_key(name.as_str()));
        let lines = values
            .iter()
            .map(|(name, value)| format!("{name} = {value}\n"));
        Ok(lines.collect())
    }
}

fn read_variable_file(path: &Path) -> anyhow::Result<Vec<(String, String)>> {
    let text = read_text(path)?;
    if is_json(&text) {
        let values: Map<String, Value> = serde_json::from_str(&text)?;
        let values = values.into_iter();
        return Ok(values.map(|(name, it)| (name, hcl::literal(&it))).collect());
    }
    let values = hcl::assignments(&text).map_err(|cause| anyhow!(cause))?;
    let values = values.into_iter();
    Ok(values.map(|(name, it)| (name.into(), it.into())).collect())
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    Ok(read_job_file(path)?.trim_start_matches('\u{feff}').into())
}

fn is_json(text: &str) -> bool {
    text.trim_start().starts_with('{')
}
