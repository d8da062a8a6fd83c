//! A spinner for commands that wait.
//!
//! The spinner draws on standard error, and only on a terminal, so scripts never see it.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish};

/// A running spinner, which is cleared when it is dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn start(message: impl AsRef<str>) -> Self {
        let progress = Self(ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
        progress.set_message(message);
        progress.0.enable_steady_tick(Duration::from_millis(100));
        progress
    }

    /// Shows several lines. The caller must have made them printable.
    pub fn draw(&self, lines: String) {
        self.0.set_message(lines);
    }

    pub fn set_message(&self, message: impl AsRef<str>) {
        self.0
            .set_message(super::terminal::printable(message.as_ref()));
    }
}
