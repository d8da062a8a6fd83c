//! The settings of tagway's own log and of the access log.
//!
//! The formats parse from text, so that flags and the config file accept the same spellings.

use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;

use crate::text::{canonical_name, unknown_name_error};

/// The destinations and formats of the logs.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct LogSettings {
    pub format: LogFormat,
    /// The file of the access log, or `-` for standard output. `None` turns the log off.
    pub access: Option<PathBuf>,
    pub access_format: AccessLogFormat,
    /// Whether the access log shows query strings, which often hold secrets.
    pub access_query: bool,
}

/// The format of tagway's own log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match canonical_name(text).as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(unknown_name_error("log format", text, &["text", "json"])),
        }
    }
}

impl TryFrom<String> for LogFormat {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

/// The format of the access log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum AccessLogFormat {
    #[default]
    Json,
    /// The combined log format of Apache and nginx.
    Combined,
}

impl FromStr for AccessLogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match canonical_name(text).as_str() {
            "json" => Ok(Self::Json),
            "combined" => Ok(Self::Combined),
            _ => Err(unknown_name_error(
                "access log format",
                text,
                &["json", "combined"],
            )),
        }
    }
}

impl TryFrom<String> for AccessLogFormat {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
