//! Gathers the layers of a config, and turns them into a [`Config`].
//!
//! From the lowest to the highest, the layers are the translation of Traefik's and Fabio's files,
//! the files in `conf.d`, the config file, and the variables and flags.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

use super::error::{ConfigError, FileError};
use super::layers::{self, Layer};
use super::values::List;
use super::{ConfigFile, InputFiles, merged_list, print};
use crate::foreign::{self, Translation};
use crate::{Config, Dialect, Listener, Overrides};

impl Config {
    /// Reads the config file at `path`, if there is one, with the `conf.d` folder beside it, and
    /// merges it with `flags`.
    pub fn load(path: Option<&Path>, flags: &Overrides) -> Result<Self, ConfigError> {
        Self::load_noting(path, flags, &mut InputFiles::default())
    }

    /// Does what [`Config::load`] does, and notes the files that it looks at, even if it fails.
    pub fn load_noting(
        path: Option<&Path>,
        flags: &Overrides,
        inputs: &mut InputFiles,
    ) -> Result<Self, ConfigError> {
        Stack::new(read_own(path, flags, inputs)?, flags, inputs)?.config()
    }

    /// Parses the text of a config file, and merges it with `flags`. Errors call the file `name`.
    /// This reads the files that the text names, but no `conf.d`.
    pub fn parse(name: &str, text: &str, flags: &Overrides) -> Result<Self, ConfigError> {
        let file = Layer::new(name.to_owned(), text.to_owned(), &[]).with_placeholders(flags)?;
        Stack::new(vec![file], flags, &mut InputFiles::default())?.config()
    }

    /// Returns one config file that says what [`Config::load`] reads from all its layers, except
    /// for tokens.
    pub fn print(path: Option<&Path>, flags: &Overrides) -> Result<String, ConfigError> {
        let inputs = &mut InputFiles::default();
        let stack = Stack::new(read_own(path, flags, inputs)?, flags, inputs)?;
        let config = stack.config()?;
        let table = deserialize(stack.merged()?).map_err(|error| stack.locate(error))?;
        print::render(table, &stack.flags, &config).map_err(ConfigError::new)
    }
}

/// Reads tagway's own files. The config file comes last, since it is the highest layer.
fn read_own(
    path: Option<&Path>,
    flags: &Overrides,
    inputs: &mut InputFiles,
) -> Result<Vec<Layer>, ConfigError> {
    let Some(path) = path else {
        let nothing = Layer::new(String::new(), String::new(), &[]);
        return Ok(vec![nothing.with_placeholders(flags)?]);
    };
    let text = inputs.read(path).map_err(ConfigError::new)?;
    let mut lines = text.lines().map(str::trim);
    if lines.all(|line| line.is_empty() || line.starts_with('#')) {
        inputs.note_blank(path);
    }
    let name = path.display().to_string();
    let mut layers = vec![Layer::new(name, text, &[]).with_placeholders(flags)?];
    for part in conf_d(path, inputs).map_err(ConfigError::new)? {
        let text = inputs.read(&part).map_err(ConfigError::new)?;
        let layer = Layer::new(part.display().to_string(), text, &layers);
        layers.push(layer.with_placeholders(&Overrides::default())?);
    }
    layers.rotate_left(1);
    Ok(layers)
}

/// Lists the `*.toml` files in the `conf.d` beside the config file. Editors' backups and lock files
/// have another ending, or begin with `.` or `#`.
fn conf_d(config_file: &Path, inputs: &mut InputFiles) -> Result<Vec<PathBuf>, String> {
    let folder = config_file.with_file_name("conf.d");
    inputs.note(&folder);
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let mut paths = inputs.list(&folder)?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_toml = name.to_ascii_lowercase().ends_with(".toml");
        is_toml && !name.starts_with(['.', '#']) && !path.is_dir()
    });
    Ok(paths)
}

/// The keys of tagway's own files that the translation depends on.
#[derive(Default, Deserialize)]
#[serde(default)]
struct EarlyKeys {
    #[serde(alias = "traefik-config")]
    traefik_config: Option<PathBuf>,
    #[serde(alias = "fabio-config")]
    fabio_config: Option<PathBuf>,
    listen: List<Listener>,
    #[serde(alias = "listen-tls")]
    listen_tls: Option<List<Listener>>,
    #[serde(alias = "listen-tcp")]
    listen_tcp: Option<List<Listener>>,
    #[serde(alias = "listen-udp")]
    listen_udp: Option<List<Listener>>,
}

/// All layers of a config.
struct Stack {
    translation: Translation,
    /// The translation as TOML.
    translated: Layer,
    /// tagway's own files, from the lowest to the highest. There is at least one.
    own: Vec<Layer>,
    flags: Overrides,
}

impl Stack {
    fn new(
        own: Vec<Layer>,
        flags: &Overrides,
        inputs: &mut InputFiles,
    ) -> Result<Self, ConfigError> {
        let keys: EarlyKeys = deserialize(merge_all(&own)?).map_err(|it| locate_in(&own, it))?;
        let mut flags = flags.clone();
        flags.traefik_config = flags.traefik_config.or(keys.traefik_config);
        flags.fabio_config = flags.fabio_config.or(keys.fabio_config);
        let (traefik, fabio) = (given(&flags.traefik_config), given(&flags.fabio_config));
        let mut translation =
            foreign::translate(traefik, fabio, inputs).map_err(ConfigError::new)?;
        if flags.listen.is_empty() {
            flags.listen = keys.listen.0;
        }
        flags.listen_tls = flags.listen_tls.or(keys.listen_tls.map(|list| list.0));
        flags.listen_tcp = flags.listen_tcp.or(keys.listen_tcp.map(|list| list.0));
        flags.listen_udp = flags.listen_udp.or(keys.listen_udp.map(|list| list.0));
        foreign::replace_listeners(&mut translation, &mut flags).map_err(ConfigError::new)?;
        translation.findings.sort();
        translation.findings.dedup();
        let text = toml::to_string(&translation.table)
            .map_err(|cause| ConfigError::new(format!("cannot write the translation: {cause}")))?;
        Ok(Self {
            translated: Layer::new("the translation".into(), text, &own),
            translation,
            own,
            flags,
        })
    }

    fn merged(&self) -> Result<DeTable<'_>, ConfigError> {
        let own = merge_all(&self.own)?;
        Ok(layers::merge(self.translated.parse()?, own))
    }

    fn config(&self) -> Result<Config, ConfigError> {
        let file: ConfigFile = deserialize(self.merged()?).map_err(|it| self.locate(it))?;
        let mut flags = self.flags.clone();
        flags.tags = merged_list(&flags.tags, &file.tags.0);
        let named = [
            (Dialect::Traefik, &self.flags.traefik_config),
            (Dialect::Fabio, &self.flags.fabio_config),
        ];
        let named = named.map(|(dialect, path)| Some((dialect, given(path)?.to_owned())));
        let foreign_files = Vec::from_iter(named.into_iter().flatten());
        // Another proxy's file turns its dialect on.
        let dialects = foreign_files.iter().map(|(dialect, _)| dialect.to_string());
        flags.tags.extend(dialects);
        let mut config = file.merge(flags).map_err(|error| self.locate(error))?;
        config.foreign_files = foreign_files;
        let placeholders = self.own.iter().flat_map(|layer| &layer.placeholders);
        let warnings = placeholders.map(|found| found.message.clone());
        config.warnings.extend(warnings);
        config.findings.clone_from(&self.translation.findings);
        Ok(config)
    }

    fn locate(&self, error: FileError) -> ConfigError {
        if !self.translated.holds(&error) {
            return locate_in(&self.own, error);
        }
        // Nobody sees the translation's own lines, so the error names what was translated.
        let table = self.translated.parse().unwrap_or_default();
        let found = error.start().and_then(|at| layers::path_to(&table, at));
        let (path, text) = found.unwrap_or_default();
        let place = match self.translation.origin(&path, text.as_deref()) {
            Some((file, Some(line))) => format!("{file}:{line}"),
            Some((file, None)) => file.to_owned(),
            None => "the translation".to_owned(),
        };
        error.prefixed(&format!("{place}: as tagway's `{}`", path.join(".")))
    }
}

/// An empty path turns a lower layer's file off.
fn given(path: &Option<PathBuf>) -> Option<&Path> {
    path.as_deref().filter(|path| !path.as_os_str().is_empty())
}

fn merge_all(own: &[Layer]) -> Result<DeTable<'_>, ConfigError> {
    own.iter().try_fold(DeTable::new(), |lower, layer| {
        Ok(layers::merge(lower, layer.parse()?))
    })
}

fn deserialize<T: DeserializeOwned>(table: DeTable<'_>) -> Result<T, FileError> {
    let deserializer = Deserializer::from(Spanned::new(0..0, table));
    Ok(T::deserialize(deserializer)?)
}

/// Locates an error in tagway's own files. One that has no place counts as the config file's.
fn locate_in(own: &[Layer], error: FileError) -> ConfigError {
    let layer = own.iter().find(|layer| layer.holds(&error));
    layer.unwrap_or(&own[own.len() - 1]).locate(error)
}
