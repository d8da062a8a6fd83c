//! Reads environment variables as Consul's and Nomad's own CLIs read them.
//!
//! The settings of both sources are built through [`Environment`]. A blank variable counts as
//! unset.

/// A setting that cannot work. The message names it, and holds no secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SettingError(String);

/// Looks variables up by name, in the process's environment or in a test's.
pub(crate) struct Environment<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    pub fn text(&self, name: &str) -> Option<String> {
        non_blank(&self.0(name)?)
    }

    pub fn flag(&self, name: &str) -> Result<Option<bool>, SettingError> {
        let parse = |text: String| match text.to_ascii_lowercase().as_str() {
            "1" | "t" | "true" => Ok(true),
            "0" | "f" | "false" => Ok(false),
            _ => invalid_setting(format!("{name} must be true or false, not {text:?}")),
        };
        self.text(name).map(parse).transpose()
    }

    /// The content of the file that the variable names.
    pub fn file(&self, name: &str) -> Result<Option<Vec<u8>>, SettingError> {
        let read = |path: String| {
            std::fs::read(&path)
                .or_else(|e| invalid_setting(format!("{name}: cannot read {path}: {e}")))
        };
        self.text(name).map(read).transpose()
    }
}

pub(crate) fn non_blank(text: &str) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

pub(crate) fn invalid_setting<T>(message: impl Into<String>) -> Result<T, SettingError> {
    Err(SettingError(message.into()))
}

/// Fails if `value` holds a placeholder that was never expanded. `name` says where the value comes
/// from. The value may be a secret, so it is not shown.
pub(super) fn reject_placeholder(name: &str, value: Option<&str>) -> Result<(), SettingError> {
    match value {
        Some(value) => tagway_config::check_expanded(name, value).map_err(SettingError),
        None => Ok(()),
    }
}
