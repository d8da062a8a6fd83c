//! The flags, variables and files that a proxy starts with.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::command::binary;
use super::{Consul, Nomad, Outcome, Tagway};

/// A builder that starts a proxy. The proxy gets free ports, its own state folder and an empty
/// environment.
#[derive(Debug)]
pub struct Launch {
    subcommand: &'static str,
    listen: Option<String>,
    admin: String,
    args: Vec<String>,
    env: Vec<(String, String)>,
    folder: TempDir,
}

impl Launch {
    pub(super) fn new(subcommand: &'static str) -> Self {
        Self {
            subcommand,
            listen: Some("127.0.0.1:0".into()),
            admin: "127.0.0.1:0".into(),
            args: Vec::new(),
            env: Vec::new(),
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn consul(self, consul: &Consul) -> Self {
        self.args(&["--consul", &consul.url()])
    }

    pub fn nomad(self, nomad: &Nomad) -> Self {
        self.args(&["--nomad", &nomad.url()])
    }

    pub fn config(self, text: &str) -> Self {
        let path = self.config_file();
        fs::write(&path, text).unwrap();
        self.args(&["--config", path.to_str().unwrap()])
    }

    /// Adds the TLS listener `websecure`, with HTTP/3 and a self-signed certificate for `name`.
    pub fn http3_for(self, name: &str) -> Self {
        let folder = self.folder.path().join("certificates");
        fs::create_dir(&folder).unwrap();
        super::http3::write_certificate(&folder, name);
        self.args(&["--listen-tls", "127.0.0.1:0", "--http3"])
            .args(&["--cert-dir", folder.to_str().unwrap()])
    }

    /// Replaces the `--listen` flag. With `None`, the config or a variable must give the address.
    pub fn listen(mut self, listen: Option<&str>) -> Self {
        self.listen = listen.map(str::to_owned);
        self
    }

    pub fn admin(mut self, address: &str) -> Self {
        self.admin = address.to_owned();
        self
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.args.extend(args.iter().map(|&arg| arg.to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.to_owned(), value.to_owned()));
        self
    }

    pub fn state_dir(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    /// Starts the proxy and waits until it is ready.
    pub async fn start(self) -> Tagway {
        let tagway = self.start_unready().await;
        tagway.wait_until_ready().await;
        tagway
    }

    /// Starts the proxy and waits only until its admin listener answers.
    pub async fn start_unready(self) -> Tagway {
        Tagway::spawn(self).await
    }

    /// Runs a start that should exit by itself, and returns its exit code and output.
    pub async fn outcome(self) -> Outcome {
        Outcome::of(self.command()).await
    }

    pub(super) fn token(&self) -> Option<&str> {
        let found = self
            .env
            .iter()
            .find(|(name, _)| name == "TAGWAY_ADMIN_TOKEN");
        found.map(|(_, token)| token.as_str())
    }

    pub(super) fn config_file(&self) -> PathBuf {
        self.folder.path().join("tagway.toml")
    }

    pub fn command(&self) -> Command {
        let mut command = binary();
        command.args([self.subcommand, "--admin", &self.admin]);
        command.args(self.listen.iter().flat_map(|listen| ["--listen", listen]));
        command.arg("--state-dir").arg(self.state_dir());
        command.args(&self.args).envs(self.env.iter().cloned());
        command
    }
}
