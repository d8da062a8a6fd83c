//! Keeps the engine's acceptors equal to the TLS options of the config, and to their CA files.

use std::collections::BTreeMap;
use std::sync::Arc;

use tagway_config::{TlsOptions, TlsSettings};
use tagway_engine::tls::Tls;

use super::FileStamp;

/// The inputs from which an acceptor was last built.
struct Applied {
    options: Arc<TlsOptions>,
    ca_stamps: Vec<Option<FileStamp>>,
}

/// The options that are in use, by name.
#[derive(Default)]
pub struct Acceptors(BTreeMap<String, Applied>);

impl Acceptors {
    /// Rebuilds the acceptors whose options or CA files have changed. Returns the errors, by the
    /// name of their options.
    pub fn refresh(&mut self, tls: &Tls, settings: &TlsSettings) -> BTreeMap<String, String> {
        self.0.retain(|name, _| {
            let stays = settings.options.contains_key(name);
            if !stays {
                tls.refuse(name);
            }
            stays
        });
        let mut errors = BTreeMap::new();
        for (name, options) in &settings.options {
            if let Err(cause) = self.apply(tls, name, options) {
                errors.insert(name.clone(), format!("{cause:#}"));
            }
        }
        errors
    }

    fn apply(&mut self, tls: &Tls, name: &str, options: &Arc<TlsOptions>) -> anyhow::Result<()> {
        let ca_stamps: Vec<_> = options.client_ca.iter().map(FileStamp::of_source).collect();
        let unchanged = self.0.get(name).filter(|old| old.options == *options);
        if unchanged.is_some_and(|old| old.ca_stamps == ca_stamps) {
            return Ok(());
        }
        let same_options = unchanged.is_some();
        match tls.accept(name, options) {
            Ok(()) => {
                let options = options.clone();
                let applied = Applied { options, ca_stamps };
                self.0.insert(name.to_owned(), applied);
                Ok(())
            }
            Err(cause) if same_options => Err(cause.context(format!(
                "the old client_ca stays in use for the TLS options {name:?}"
            ))),
            // Fail closed, since the old options may admit clients that the new ones keep out.
            Err(cause) => {
                tls.refuse(name);
                self.0.remove(name);
                Err(cause.context(format!(
                    "no TLS client can connect with the options {name:?}"
                )))
            }
        }
    }
}
