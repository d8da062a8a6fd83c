//! `tagway migrate --compare`: sends the same requests to the old proxy and to tagway, and lists
//! where their answers differ.
//!
//! `samples.rs` derives requests from a route, and `plan.rs` picks those for a pair of URLs.
//! `client.rs` sends them, `judge.rs` compares the answers, and `report.rs` shows the result.

mod client;
mod examples;
mod judge;
mod plan;
mod report;
mod samples;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::ensure;
use clap::{Args, value_parser};
use reqwest::{StatusCode, Url};
use tokio::time::{Interval, MissedTickBehavior, interval, sleep};

use crate::cli::terminal::print;
use crate::control::Snapshot;
use client::{Answer, Pair, parse_url};
use judge::{Field, Judge, OwnPorts};
use plan::{Plan, Question};
use report::{Compared, Difference, Gap, Report};

/// How often a sample is sent before a difference counts. Two proxies that split evenly and at
/// random disagree this often in a row on about one sample in 30,000.
const MAX_TRIES: usize = 8;
/// The same, if a try has timed out or met a rate limit, and so is slow.
const MAX_SLOW_TRIES: usize = 3;
/// The pause after only one proxy has answered 429, since two limiters never refill in step.
const RATE_LIMIT_PAUSE: Duration = Duration::from_secs(1);
const MAX_SAMPLES: usize = 100_000;
const MAX_DURATION: Duration = Duration::from_secs(30 * 60);

#[derive(Args)]
pub struct CompareArgs {
    /// Send samples of every route to the old proxy and to tagway, and exit 1 if the answers differ; may repeat, for HTTP and HTTPS
    #[arg(long, num_args = 2, value_names = ["OLD_URL", "NEW_URL"], value_parser = parse_url)]
    compare: Vec<Url>,
    /// The most requests a second that --compare sends to each proxy
    #[arg(
        long,
        value_name = "N",
        default_value_t = 50,
        requires = "compare",
        value_parser = value_parser!(u32).range(1..=1000)
    )]
    rate: u32,
}

impl CompareArgs {
    pub fn is_requested(&self) -> bool {
        !self.compare.is_empty()
    }

    /// Prints the report, and fails unless it shows that the proxies agree.
    pub async fn run(&self, snapshot: &Snapshot, json: bool) -> anyhow::Result<()> {
        let mut pairs = Vec::new();
        for [old, new] in self.compare.as_chunks::<2>().0 {
            pairs.push(Pair::connect(old, new).await?);
        }
        let mut pace = interval(Duration::from_secs(1) / self.rate);
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let comparison = Comparison {
            plan: Plan::new(snapshot),
            judge: Judge::new(own_ports(snapshot, &pairs)),
            report: Report::default(),
            pace,
            deadline: Instant::now() + MAX_DURATION,
        };
        let report = comparison.run(&pairs).await?;
        if json {
            print(serde_json::to_string_pretty(&report)?)?;
        } else {
            print(report.render())?;
        }
        ensure!(report.differences.is_empty(), "the proxies differ");
        let doubts = report.inconclusive.join("; ");
        ensure!(doubts.is_empty(), "nothing is proved: {doubts}");
        Ok(())
    }
}

/// The config's listeners count for both proxies, since the config may be the old proxy's own file.
fn own_ports(snapshot: &Snapshot, pairs: &[Pair]) -> OwnPorts {
    let listeners = &snapshot.config.startup.listeners;
    let configured = || listeners.iter().map(|listener| listener.address.port());
    OwnPorts {
        old: configured()
            .chain(pairs.iter().map(|it| it.old.port()))
            .collect(),
        new: configured()
            .chain(pairs.iter().map(|it| it.new.port()))
            .collect(),
        include_tls: pairs.iter().any(Pair::is_tls),
    }
}

struct Comparison<'s> {
    plan: Plan<'s>,
    judge: Judge,
    report: Report,
    pace: Interval,
    deadline: Instant,
}

impl Comparison<'_> {
    async fn run(mut self, pairs: &[Pair]) -> anyhow::Result<Report> {
        let mut any_served = false;
        for pair in pairs {
            let questions = self.plan.questions(pair);
            let served = self.ask_all(pair, &questions).await?;
            any_served |= served;
            // A listener with no routes rightly serves nothing, as long as another pair does.
            let has_routes = questions.iter().any(|question| question.is_routed);
            let is_last = self.report.compared.len() == pairs.len();
            if !served && (has_routes || (is_last && !any_served)) {
                self.report.inconclusive.push(format!(
                    "{} and {} gave no response other than 404, so check the URLs and the routes",
                    pair.old.url, pair.new.url
                ));
            }
        }
        let gaps = self.plan.gaps().into_iter();
        let gaps = gaps.map(|(route, reason)| Gap { route, reason });
        self.report.not_compared.extend(gaps);
        self.report.ignored = self.judge.ignored;
        Ok(self.report)
    }

    /// Returns whether either proxy gave any response other than 404.
    async fn ask_all(&mut self, pair: &Pair, questions: &[Question]) -> anyhow::Result<bool> {
        let (mut samples, mut served) = (0, false);
        let mut silent_routes = BTreeSet::new();
        for question in questions {
            if samples == MAX_SAMPLES || Instant::now() >= self.deadline {
                self.report.inconclusive.push(format!(
                    "only {samples} of {} samples fit in the limits of {MAX_SAMPLES} samples and {}",
                    questions.len(),
                    humantime::format_duration(MAX_DURATION)
                ));
                break;
            }
            // A long poll would cost a whole timeout for each of its near misses.
            if silent_routes.contains(&question.route) {
                continue;
            }
            samples += 1;
            let (fields, answers) = self.ask(pair, question).await?;
            served |= answers.iter().any(
                |it| matches!(it, Answer::Response(status, _) if *status != StatusCode::NOT_FOUND),
            );
            if answers.iter().any(|it| matches!(it, Answer::TimedOut)) {
                silent_routes.insert(&question.route);
                self.add_gap(question, "a sample timed out, so no more were sent".into());
            } else if fields.is_empty() && question.is_routed && answers.iter().all(is_failure) {
                let status = judge::status(&answers[0]);
                self.add_gap(question, format!("both proxies gave {status}"));
            }
            if !fields.is_empty() {
                let difference = difference(pair, question, fields);
                self.report.differences.push(difference);
            }
        }
        self.report.compared.push(Compared {
            old: pair.old.url.to_string(),
            new: pair.new.url.to_string(),
            listeners: self.plan.listeners_of(pair),
            samples,
        });
        Ok(served)
    }

    /// Repeats a question until the proxies agree, or have had enough tries. Returns the fields
    /// that still differ, and all the answers.
    async fn ask(
        &mut self,
        pair: &Pair,
        question: &Question,
    ) -> anyhow::Result<(Vec<Field>, Vec<Answer>)> {
        let (mut old, mut new) = (Vec::new(), Vec::new());
        loop {
            self.pace.tick().await;
            let answers = pair.ask(&question.sample).await?;
            let is_limited = is_rate_limit(&answers.0) || is_rate_limit(&answers.1);
            let timed_out = matches!(answers, (Answer::TimedOut, _) | (_, Answer::TimedOut));
            old.push(answers.0);
            new.push(answers.1);
            let fields = self.judge.compare(question, &old, &new);
            let is_slow = is_limited || timed_out;
            let max_tries = if is_slow { MAX_SLOW_TRIES } else { MAX_TRIES };
            if fields.is_empty() || old.len() >= max_tries {
                old.append(&mut new);
                return Ok((fields, old));
            }
            if is_limited {
                sleep(RATE_LIMIT_PAUSE).await;
            }
        }
    }

    fn add_gap(&mut self, question: &Question, reason: String) {
        let route = question.route.clone();
        self.report.not_compared.insert(Gap { route, reason });
    }
}

fn is_rate_limit(answer: &Answer) -> bool {
    matches!(answer, Answer::Response(StatusCode::TOO_MANY_REQUESTS, _))
}

/// Whether the answer hides what the route does when it works.
fn is_failure(answer: &Answer) -> bool {
    match answer {
        Answer::Response(status, _) => matches!(status.as_u16(), 401 | 403 | 429 | 502..=504),
        _ => true,
    }
}

fn difference(pair: &Pair, question: &Question, fields: Vec<Field>) -> Difference {
    let sample = &question.sample;
    Difference {
        route: question.route.clone(),
        method: sample.method().to_string(),
        url: pair.new.public_url(sample),
        headers: sample.headers.iter().cloned().collect(),
        fields,
        curl_old: pair.old.curl(sample),
        curl_new: pair.new.curl(sample),
    }
}
