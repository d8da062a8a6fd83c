//! Where the logs go, and in what form.

use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;

use crate::words::{canonical, unknown};

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct LogSettings {
    pub format: LogFormat,
    /// `-` stands for standard output.
    pub access: Option<PathBuf>,
    pub access_format: AccessLogFormat,
    /// Whether the access log shows query strings, which often hold secrets.
    pub access_query: bool,
}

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
        match canonical(text).as_str() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err(unknown("log format", text, &["text", "json"])),
        }
    }
}

impl TryFrom<String> for LogFormat {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum AccessLogFormat {
    #[default]
    Json,
    Combined,
}

impl FromStr for AccessLogFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match canonical(text).as_str() {
            "json" => Ok(Self::Json),
            "combined" => Ok(Self::Combined),
            _ => Err(unknown("access log format", text, &["json", "combined"])),
        }
    }
}

impl TryFrom<String> for AccessLogFormat {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
