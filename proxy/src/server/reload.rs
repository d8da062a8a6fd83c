//! Loads the config, and reloads it on SIGHUP or when one of its files changes.
//!
//! A bad file leaves the old config in force, and is reported as a problem. Startup settings, such
//! as listeners, keep their old values until a restart.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use tagway_config::{Config, ConfigError, InputFiles, Listener, Overrides, Problem};
use tagway_discovery::{FileWatch, ProblemReporter, watch_file};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use super::input_watch;
use super::sources::Sources;
use super::systemd::Systemd;

/// How many keys of other proxies' files are listed as problems.
const MAX_LISTED_FINDINGS: usize = 100;

/// The inputs from which a config is loaded, at the start and at each reload.
#[derive(Clone)]
pub struct ConfigSource {
    pub file: Option<PathBuf>,
    pub flags: Overrides,
    /// The state folder to use when neither the flags nor the file name one.
    pub default_state_dir: Option<PathBuf>,
}

impl ConfigSource {
    pub fn load(&self) -> Result<Config, ConfigError> {
        self.load_noting(&mut InputFiles::default())
    }

    fn load_noting(&self, inputs: &mut InputFiles) -> Result<Config, ConfigError> {
        let mut config = Config::load_noting(self.file.as_deref(), &self.flags, inputs)?;
        config.startup.state_dir = config.startup.state_dir.or(self.default_state_dir.clone());
        Ok(config)
    }

    /// Loads the config as if the flags named exactly these listeners.
    pub fn load_with_listeners(&self, listeners: &[Listener]) -> Result<Config, ConfigError> {
        self.with_listeners(listeners).load()
    }

    fn with_listeners(&self, listeners: &[Listener]) -> Self {
        let given_by = |flag| {
            listeners
                .iter()
                .filter(|l| l.flag() == flag)
                .cloned()
                .collect()
        };
        let mut source = self.clone();
        source.flags.listen = given_by("--listen");
        source.flags.listen_tls = Some(given_by("--listen-tls"));
        source.flags.listen_tcp = Some(given_by("--listen-tcp"));
        source.flags.listen_udp = Some(given_by("--listen-udp"));
        source
    }
}

/// The cause of a reload.
#[derive(Clone, Copy, PartialEq)]
enum Trigger {
    Sighup,
    FileChange,
}

/// The task that publishes each new config to the sources and to the config's subscribers.
pub struct Reloader {
    source: ConfigSource,
    config: watch::Sender<Arc<Config>>,
    sources: Sources,
    problems: ProblemReporter,
    hangup: Signal,
    file: Option<FileWatch>,
    /// The files that the last load looked at, even if it failed.
    inputs: InputFiles,
    /// The files of the config in force, once a reload has seen them.
    good_inputs: Option<InputFiles>,
    /// The messages of the findings that are listed as problems.
    listed_findings: BTreeSet<String>,
}

impl Reloader {
    pub fn new(
        source: ConfigSource,
        config: watch::Sender<Arc<Config>>,
        sources: Sources,
        problems: ProblemReporter,
    ) -> std::io::Result<Self> {
        let file = match source.file.as_deref().map(watch_file).transpose() {
            Ok(file) => file,
            Err(cause) => {
                let message = format!(
                    "the config file cannot be watched, so only SIGHUP reloads it: {cause}"
                );
                problems.set("config-watch", Some(Problem::new("bad-config", message)));
                None
            }
        };
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            source,
            config,
            sources,
            problems,
            file,
            inputs: InputFiles::default(),
            good_inputs: None,
            listed_findings: BTreeSet::new(),
        })
    }

    pub async fn run(mut self, systemd: Arc<Systemd>) {
        // The first round catches an edit made between the first load and the start of the watch.
        let mut trigger = Trigger::FileChange;
        loop {
            let systemd_is_waiting = trigger == Trigger::Sighup && systemd.reloading();
            let problem = self.reload(trigger).await.unwrap_or_else(|cause| {
                let message = format!("the old config stays in force: {cause}");
                Some(Problem::new("bad-config", message))
            });
            self.problems.set("config", problem);
            let warnings = self.config.borrow().warnings.join("; ");
            let problem = (!warnings.is_empty()).then(|| Problem::new("placeholder", warnings));
            self.problems.set("config-warnings", problem);
            let warnings = self.config.borrow().error_pages.warnings.join("; ");
            let problem = (!warnings.is_empty()).then(|| Problem::new("error-pages", warnings));
            self.problems.set("error-pages", problem);
            self.list_findings();
            if systemd_is_waiting {
                let config = self.config.borrow().clone();
                systemd.reloaded(&config).await;
            }
            if let Some(watched) = &self.source.file {
                self.inputs.ignore_changes_to(watched);
            }
            let changed = async {
                self.file.as_mut()?.changed().await;
                Some(())
            };
            trigger = tokio::select! {
                _ = self.hangup.recv() => Trigger::Sighup,
                Some(()) = changed => Trigger::FileChange,
                () = input_watch::changed(&self.inputs) => Trigger::FileChange,
            };
        }
    }

    /// Lists a problem for each key of another proxy's file that has no equivalent.
    fn list_findings(&mut self) {
        let config = self.config.borrow().clone();
        let mut findings = config.findings.iter().filter(|it| !it.harmless);
        let first = findings.by_ref().take(MAX_LISTED_FINDINGS);
        let mut messages: BTreeSet<_> = first.map(ToString::to_string).collect();
        let more = findings.count();
        if more > 0 {
            messages.insert(format!(
                "{more} more keys have no equivalent: `tagway check` lists all"
            ));
        }
        for message in self.listed_findings.union(&messages) {
            let problem = messages
                .get(message)
                .map(|it| Problem::new("unsupported-key", it));
            self.problems.set(&format!("finding {message}"), problem);
        }
        self.listed_findings = messages;
    }

    /// Loads the config, and publishes it if it has changed. Returns a problem if a part of the
    /// change needs a restart.
    async fn reload(&mut self, trigger: Trigger) -> anyhow::Result<Option<Problem>> {
        let running = self.config.borrow().clone();
        self.inputs = InputFiles::default();
        let mut config = self.source.load_noting(&mut self.inputs)?;
        let needs_restart = config.startup != running.startup;
        if needs_restart {
            // Routes must go on referring to the listeners that exist.
            let source = self.source.with_listeners(&running.startup.listeners);
            self.inputs = InputFiles::default();
            config = source.load_noting(&mut self.inputs)?;
            config.startup = running.startup.clone();
            let traefik = &mut config.routing.traefik;
            traefik.keep_entry_points_of(&running.routing.traefik);
        }
        // A file that is being rewritten is empty for a moment, and an empty file is valid.
        if trigger == Trigger::FileChange
            && (needs_restart || config != *running)
            && let Some(file) = self.inputs.emptied_since(self.good_inputs.as_ref())
        {
            let file = file.display();
            anyhow::bail!("the config file {file} is empty; send SIGHUP if that is meant");
        }
        // A folder of pages that is being replaced is empty for a moment too.
        if let Some(folder) = &config.error_pages.folder
            && config.error_pages.is_empty()
            && !running.error_pages.is_empty()
        {
            anyhow::bail!("error_pages: {folder:?} holds no page");
        }
        self.good_inputs = Some(self.inputs.clone());
        if config != *running {
            self.sources.prepare(&config).await;
            // The sources change under the channel's lock, so whoever sees the new fixed instances
            // also finds the new config.
            self.config.send_modify(|current| {
                self.sources.configure(&config);
                *current = Arc::new(config);
            });
            tracing::info!("config reloaded");
        }
        let message = "listeners, sources, logs, traces, the state folder and threads change only at a restart";
        Ok(needs_restart.then(|| Problem::new("restart-needed", message)))
    }
}
