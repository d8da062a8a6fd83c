//! Reloads the config file on SIGHUP and when it changes. A bad file keeps the old config.

use std::path::PathBuf;
use std::sync::Arc;

use tagway_config::{Config, ConfigError, Listener, Overrides, Problem};
use tagway_discovery::{Feed, FileWatch, watch_file};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;

use super::sources::Sources;
use super::systemd::Systemd;

#[derive(Clone)]
pub struct ConfigSource {
    pub file: Option<PathBuf>,
    pub flags: Overrides,
    /// Used when neither the flags nor the file name one.
    pub default_state_dir: Option<PathBuf>,
}

impl ConfigSource {
    pub fn load(&self) -> Result<Config, ConfigError> {
        let mut config = Config::load(self.file.as_deref(), &self.flags)?;
        config.startup.state_dir = config.startup.state_dir.or(self.default_state_dir.clone());
        Ok(config)
    }

    /// As if the flags named just these.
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

pub struct Reloader {
    source: ConfigSource,
    config: watch::Sender<Arc<Config>>,
    sources: Sources,
    feed: Feed,
    hangup: Signal,
    file: Option<FileWatch>,
}

impl Reloader {
    pub fn new(
        source: ConfigSource,
        config: watch::Sender<Arc<Config>>,
        sources: Sources,
        feed: Feed,
    ) -> std::io::Result<Self> {
        let file = source
            .file
            .as_deref()
            .map(watch_file)
            .transpose()
            .unwrap_or_else(|cause| {
                let message = format!(
                    "the config file cannot be watched, so only SIGHUP reloads it: {cause}"
                );
                feed.set_problem("config-watch", Some(Problem::new("bad-config", message)));
                None
            });
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            source,
            config,
            sources,
            feed,
            file,
        })
    }

    pub async fn run(mut self, systemd: Arc<Systemd>) {
        // The first round catches an edit made between the first load and the start of the watch.
        let mut asked = false;
        loop {
            let announced = asked && systemd.reloading();
            let problem = self.reload(asked).unwrap_or_else(|cause| {
                let message = format!("the old config stays in force: {cause}");
                Some(Problem::new("bad-config", message))
            });
            self.feed.set_problem("config", problem);
            let warnings = self.config.borrow().warnings.join("; ");
            let problem = (!warnings.is_empty()).then(|| Problem::new("placeholder", warnings));
            self.feed.set_problem("config-warnings", problem);
            if announced {
                let config = self.config.borrow().clone();
                systemd.reloaded(&config).await;
            }
            let changed = async {
                self.file.as_mut()?.changed().await;
                Some(())
            };
            asked = tokio::select! {
                _ = self.hangup.recv() => true,
                Some(()) = changed => false,
            };
        }
    }

    fn reload(&self, asked: bool) -> anyhow::Result<Option<Problem>> {
        let mut config = self.source.load()?;
        // A file that is being rewritten is empty for a moment, and an empty config is valid.
        let blank = ConfigSource {
            file: None,
            ..self.source.clone()
        }
        .load()?;
        let running = self.config.borrow().clone();
        if !asked && config == blank && *running != blank {
            anyhow::bail!("the config file is empty; send SIGHUP if that is meant");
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
        let message =
            "listeners, sources, logs, the state folder and threads change only at a restart";
        Ok(needs_restart.then(|| Problem::new("restart-needed", message)))
    }
}
