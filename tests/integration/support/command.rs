//! Runs tagway commands that exit by themselves, and captures their output.

use std::process::Command;

use super::in_time;

/// Runs a command that needs no proxy, such as `["check", file]`.
pub async fn run_tagway(args: &[&str]) -> Outcome {
    let mut command = binary();
    command.args(args);
    Outcome::of(command).await
}

/// The exit code and output of a command that has ended.
#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub async fn of(command: Command) -> Self {
        let mut command = tokio::process::Command::from(command);
        let output = in_time("tagway to exit", command.kill_on_drop(true).output())
            .await
            .unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    /// Asserts exit code 0, and returns standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:?}");
        self.stdout
    }

    /// Asserts exit code 1, with output that mentions all of `words`.
    #[track_caller]
    pub fn assert_failure(&self, words: &[&str]) {
        let mentions = |word: &&str| self.stderr.contains(word) || self.stdout.contains(word);
        assert!(
            self.code == Some(1) && words.iter().all(mentions),
            "{words:?}: {self:?}"
        );
    }
}

pub(super) fn binary() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tagway"));
    command.env_clear();
    command
}
