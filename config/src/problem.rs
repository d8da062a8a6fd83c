//! A problem is something that an operator should fix.
//!
//! Sources and the control plane report problems, and `tagway problems` and the admin API list
//! them.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Something that an operator should fix.
#[derive(
    Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema,
)]
pub struct Problem {
    /// A stable identifier for scripts, such as `bad-tag`.
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    /// The cause, and what to do about it.
    pub message: String,
}

impl Problem {
    /// Creates a problem, and masks any credentials in its message.
    pub fn new(kind: &'static str, message: impl Into<String>) -> Self {
        Self {
            kind: kind.to_owned(),
            service: None,
            instance: None,
            message: crate::mask(&message.into()),
        }
    }

    /// Names the service that the problem is about.
    pub fn in_service(mut self, service: &str) -> Self {
        self.service = Some(service.to_owned());
        self
    }

    /// Names the instance that the problem is about.
    pub fn on_instance(mut self, instance: &str) -> Self {
        self.instance = Some(instance.to_owned());
        self
    }
}

/// Formats the problem on one line. Control characters are escaped, since names and tags come from
/// users.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.service.iter().chain(&self.instance);
        let mut line: Vec<_> = names.map(String::as_str).collect();
        // In Consul, an instance's id is its service's name unless it is given one.
        line.dedup_by(|instance, service| instance.eq_ignore_ascii_case(service));
        line.push(&self.message);
        line.join(": ").chars().try_for_each(|c| match c {
            c if c.is_control() => write!(f, "{}", c.escape_default()),
            c => write!(f, "{c}"),
        })
    }
}
