//! A spinner for commands that wait.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish};

/// It draws on standard error, only if that is a terminal, and is cleared when dropped.
pub struct Progress(ProgressBar);

impl Progress {
    pub fn start(message: impl AsRef<str>) -> Self {
        let progress = Self(ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
        progress.say(message);
        progress.0.enable_steady_tick(Duration::from_millis(100));
        progress
    }

    /// `lines` must be fit for a terminal already.
    pub fn draw(&self, lines: String) {
        self.0.set_message(lines);
    }

    pub fn say(&self, message: impl AsRef<str>) {
        self.0
            .set_message(super::terminal::printable(message.as_ref()));
    }
}
