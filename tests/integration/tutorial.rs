//! Runs the commands of `docs/tutorial.md` in one shell, and checks the output that the page shows.
//!
//! Each `sh` block must succeed. A `text` block after it is its output, in which:
//!
//! - `...` within a line stands for any text.
//! - A line of only `...` means that the output is trimmed. Without one, no line may be left out.
//! - Numbers may differ if the block is marked `text numbers-vary`.
//! - Spacing, empty lines and the wording of table headings are not compared.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::killpg;
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::support::*;

const PAGE: &str = include_str!("../../docs/tutorial.md");
const JOB: &str = include_str!("../../deploy/tutorial/shop.nomad.hcl");
const CONSUL_CONFIG: &str = include_str!("../../deploy/tutorial/consul.hcl");
const NOMAD_CONFIG: &str = include_str!("../../deploy/tutorial/nomad.hcl");

/// The beginnings of the two blocks that are not run. Cargo has built the binary already. The test
/// starts the dev agents itself, with the page's config files, so that they get free ports and
/// Nomad's tasks are cleaned up after a failure.
const NOT_RUN: [&str; 2] = ["cargo install ", "consul agent -dev "];

/// These limits only end a test that has failed. They measure nothing.
const STEP_TIMEOUT: Duration = Duration::from_secs(240);
const SHELL_TIMEOUT: Duration = Duration::from_secs(900);

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const END_OF_STEP: &str = "--end-of-step--";
const ELLIPSIS: &str = "...";

/// A fenced code block.
struct Block {
    /// The text after the opening fence, such as `sh`.
    kind: String,
    text: String,
}

fn code_blocks(page: &str) -> Vec<Block> {
    let fenced = page.split("\n```").skip(1).step_by(2);
    fenced
        .map(|block| {
            let (kind, text) = block.split_once('\n').expect("a block with text");
            Block {
                kind: kind.to_owned(),
                text: text.to_owned(),
            }
        })
        .collect()
}

/// A block of commands, and the output that the page shows for it.
struct Step {
    commands: String,
    shown: Option<Block>,
}

/// Panics on a block of an unknown kind, so that no command goes untested by mistake.
fn steps_to_run(page: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for block in code_blocks(page) {
        match block.kind.as_str() {
            "sh" => steps.push(Step {
                commands: block.text,
                shown: None,
            }),
            "text" | "text numbers-vary" => {
                let step = steps.last_mut().expect("commands before their output");
                assert!(step.shown.is_none(), "two outputs for {}", step.commands);
                step.shown = Some(block);
            }
            "hcl" => {}
            kind => panic!("the tutorial has a block of the unknown kind {kind:?}"),
        }
    }
    for beginning in NOT_RUN {
        let before = steps.len();
        steps.retain(|step| !step.commands.starts_with(beginning));
        assert_eq!(before - steps.len(), 1, "blocks that begin {beginning:?}");
    }
    steps
}

/// Replaces each run of digits in one pass, so that a replacement is never replaced again.
fn replace_numbers(text: &str, replacement: impl Fn(&str) -> String) -> String {
    let mut replaced = String::new();
    let mut rest = text;
    while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
        let (before, from_number) = rest.split_at(start);
        rest = from_number.trim_start_matches(|c: char| c.is_ascii_digit());
        replaced += before;
        replaced += &replacement(&from_number[..from_number.len() - rest.len()]);
    }
    replaced + rest
}

/// The lines that are not empty, with single spaces between their words.
fn normalized_lines(text: &str) -> Vec<String> {
    text.lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .filter(|line| !line.is_empty())
        .collect()
}

fn is_table_heading(line: &str) -> bool {
    line.starts_with(char::is_uppercase) && !line.contains(char::is_lowercase)
}

/// Whether `line` equals `pattern`, in which `...` stands for any text.
fn line_matches(pattern: &str, line: &str) -> bool {
    let Some((prefix, rest_of_pattern)) = pattern.split_once(ELLIPSIS) else {
        return pattern == line;
    };
    let Some(rest) = line.strip_prefix(prefix) else {
        return false;
    };
    (0..=rest.len())
        .filter_map(|skipped| rest.get(skipped..))
        .any(|tail| line_matches(rest_of_pattern, tail))
}

/// Checks that `actual` has the lines of `shown` in order, by the rules at the top of this file.
fn compare(shown: &Block, actual: &str) -> Result<(), String> {
    let lines_of = |text: &str| {
        if shown.kind.ends_with("numbers-vary") {
            normalized_lines(&replace_numbers(text, |_| "0".to_owned()))
        } else {
            normalized_lines(text)
        }
    };
    let patterns = lines_of(&shown.text);
    let lines = lines_of(actual);

    let mut unread = lines.iter();
    for pattern in patterns.iter().filter(|&pattern| pattern != ELLIPSIS) {
        let found = if is_table_heading(pattern) {
            unread.any(|line| is_table_heading(line))
        } else {
            unread.any(|line| line_matches(pattern, line))
        };
        if !found {
            return Err(format!("the line {pattern:?} is missing or out of order"));
        }
    }
    let is_trimmed = patterns.iter().any(|pattern| pattern == ELLIPSIS);
    if !is_trimmed && lines.len() != patterns.len() {
        return Err("there are lines that the page does not show".to_owned());
    }
    Ok(())
}

/// The reader's shell, which runs all the steps. Dropping it ends everything that it started.
struct Shell {
    process: Process,
    /// Holds the programs on `PATH`, and the folder that the page makes with `mktemp`.
    folder: TempDir,
}

impl Shell {
    fn start(steps: &[Step], consul: &Consul, nomad: &Nomad, admin: &Port) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path();
        symlink(env!("CARGO_BIN_EXE_tagway"), path.join("tagway")).unwrap();
        for name in ["consul", "nomad"] {
            symlink(tool(name).canonicalize().unwrap(), path.join(name)).unwrap();
        }

        let mut script = "set -e\ntype curl python3 >/dev/null\n".to_owned();
        for step in steps {
            script += &format!("{}\necho {END_OF_STEP}\n", step.commands);
        }
        // The shell outlives its last step, so that an exit always means a failed command.
        script += "sleep infinity\n";

        // `timeout` ends the whole process group even if the test itself is killed.
        let mut command = Command::new(tool("timeout"));
        command
            .args(["--signal=KILL", &SHELL_TIMEOUT.as_secs().to_string()])
            .args(["bash", "--norc", "-c", &script])
            .process_group(0)
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .env_clear()
            .env("PATH", format!("{}:/usr/bin:/bin", path.display()))
            .env("HOME", path)
            .env("TMPDIR", path)
            .env("CONSUL_HTTP_ADDR", consul.url())
            .env("NOMAD_ADDR", nomad.url())
            .env("TAGWAY_ADMIN", admin.address().to_string());
        let process = Process::spawn(command);
        Self { process, folder }
    }

    /// Waits until the step at `index` has ended, and returns what it printed.
    async fn output_of(&mut self, index: usize, step: &Step) -> String {
        let deadline = Instant::now() + STEP_TIMEOUT;
        loop {
            let log = self.process.log();
            let outputs: Vec<_> = log.split(END_OF_STEP).collect();
            if index + 1 < outputs.len() {
                return outputs[index].to_owned();
            }
            self.process.assert_running();
            assert!(
                Instant::now() < deadline,
                "gave up waiting for:\n{}",
                step.commands
            );
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let group = Pid::from_raw(self.process.id().try_into().unwrap());
        killpg(group, Signal::SIGKILL).ok();
        if std::thread::panicking() {
            print_tagway_log(self.folder.path());
        }
    }
}

fn print_tagway_log(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if let Ok(log) = std::fs::read_to_string(entry.path().join("tagway.log")) {
            eprintln!("---- tagway.log\n{log}");
        }
    }
}

#[tokio::test]
async fn the_commands_print_what_the_page_shows() {
    let consul = Consul::start_with(ConsulOptions {
        hcl: CONSUL_CONFIG.to_owned(),
        ..ConsulOptions::default()
    })
    .await;
    let nomad = Nomad::start_with(NomadOptions {
        hcl: NOMAD_CONFIG.to_owned(),
        ..NomadOptions::default()
    })
    .await;
    let (listener, admin, app) = (Port::reserve(), Port::reserve(), Port::reserve());
    let page = replace_numbers(PAGE, |number| match number {
        "8080" => listener.number().to_string(),
        "9900" => admin.number().to_string(),
        "3000" => app.number().to_string(),
        other => other.to_owned(),
    });

    let steps = steps_to_run(&page);
    let mut shell = Shell::start(&steps, &consul, &nomad, &admin);
    for (index, step) in steps.iter().enumerate() {
        let output = shell.output_of(index, step).await;
        println!("$ {}\n{}\n", step.commands, output.trim());
        if let Some(shown) = &step.shown
            && let Err(difference) = compare(shown, &output)
        {
            panic!("{difference}. The page shows:\n{}", shown.text);
        }
    }
}

#[test]
fn the_page_quotes_the_job_as_it_is() {
    let blocks = code_blocks(PAGE);
    let quotes: Vec<_> = blocks.iter().filter(|block| block.kind == "hcl").collect();
    assert!(!quotes.is_empty());
    for quote in quotes {
        assert_eq!(compare(quote, JOB), Ok(()));
    }
}

#[test]
fn output_that_differs_from_the_page_is_noticed() {
    let passes = |kind: &str, shown: &str, actual: &str| {
        let shown = Block {
            kind: kind.to_owned(),
            text: shown.to_owned(),
        };
        compare(&shown, actual).is_ok()
    };
    assert!(passes("text", "... v1  200", "  31 v1 200\n"));
    assert!(!passes("text", "... v1 200", "31 v1 500"));
    assert!(!passes("text", "... v1 200", "31 v1 200\n1 v1 502"));
    assert!(passes("text", "...\na\nb", "a\nother\nb"));
    assert!(!passes("text", "...\na\nb", "b\na"));
    assert!(passes("text numbers-vary", "failed 8", "failed 12"));
    assert!(!passes("text numbers-vary", "failed 8", "passed 8"));
}
