//! Loads the config, and reloads it on SIGHUP or when the file changes.
//!
//! A bad file leaves the old config in force, and is reported as a problem. Startup settings, such
//! as listeners, keep their old values until a restart.

use std::path::PathBuf;
use std::sync::Arc;

use tagway_config::{Config, ConfigError, Listener, Overrides, Problem};
use tagway_discovery::{FileWatch, ProblemReporter, watch_file};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use super::sources::Sources;
use super::systemd::Systemd;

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
        let mut config = Config::load(self.file.as_deref(), &self.flags)?;
        config.startup.state_dir = config.startup.state_dir.or(self.default_state_dir.clone());
        Ok(config)
    }

    /// Loads the config as if the flags named exactly these listeners.
    pub fn load_with_listeners(&self, listeners: &[Listener]) -> Result<Config, ConfigError> {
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
        source.load()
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
        })
    }

    pub async fn run(mut self, systemd: Arc<Systemd>) {
        // The first round catches an edit made between the first load and the start of the watch.
        let mut trigger = Trigger::FileChange;
        loop {
            let systemd_is_waiting = trigger == Trigger::Sighup && systemd.reloading();
            let problem = self.reload(trigger).unwrap_or_else(|cause| {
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
            if systemd_is_waiting {
                let config = self.config.borrow().clone();
                systemd.reloaded(&config).await;
            }
            let changed = async {
                self.file.as_mut()?.changed().await;
                Some(())
            };
            trigger = tokio::select! {
                _ = self.hangup.recv() => Trigger::Sighup,
                Some(()) = changed => Trigger::FileChange,
            };
        }
    }

    /// Loads the config, and publishes it if it has changed. Returns a problem if a part of the
    /// change needs a restart.
    fn reload(&self, trigger: Trigger) -> anyhow::Result<Option<Problem>> {
        let mut config = self.source.load()?;
        // A file that is being rewritten is empty for a moment, and an empty config is valid.
        let blank = ConfigSource {
            file: None,
            ..self.source.clone()
        }
        .load()?;
        let running = self.config.borrow().clone();
        if trigger == Trigger::FileChange && config == blank && *running != blank {
            anyhow::bail!("the config file is empty; send SIGHUP if that is meant");
        }
        // A folder of pages that is being replaced is empty for a moment too.
        if let Some(folder) = &config.error_pages.folder
            && config.error_pages.is_empty()
            && !running.error_pages.is_empty()
        {
            anyhow::bail!("error_pages: {folder:?} holds no page");
        }
        let needs_restart = config.startup != running.startup;
        if needs_restart {
            // Routes must go on referring to the listeners that exist.
            config = self
                .source
                .load_with_listeners(&running.startup.listeners)?;
            config.startup = running.startup.clone();
        }
        if config != *running {
            self.sources.configure(&config);
            self.config.send_replace(Arc::new(config));
            tracing::info!("config reloaded");
        }
        let message = "listeners, sources, logs, traces, the state folder and threads change only at a restart";
        Ok(needs_restart.then(|| Problem::new("restart-needed", message)))
    }
}
