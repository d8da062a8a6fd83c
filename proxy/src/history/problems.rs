//! Follows each problem from when it is raised until it is cleared.
//!
//! The parts of tagway report only the problems that they have now. The [`ProblemTracker`] compares
//! each list with the last, and gives `/v1/problems`, the event stream and the history one account
//! of when each problem began.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tagway_config::Problem;
use utoipa::ToSchema;

use super::event::{Event, EventType, format_time};

/// The kinds whose message has figures or causes that change while the problem lasts.
const KINDS_WITH_CHANGING_MESSAGE: [&str; 4] = [
    "service-failing",
    "service-down",
    "service-gone",
    "source-lagging",
];

/// Something that an operator should fix, and since when.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ProblemView {
    #[serde(flatten)]
    pub problem: Problem,
    /// When this process first saw the problem, in RFC 3339 format.
    #[serde(default)]
    pub since: String,
}

/// The problems at one moment, each under a number that it keeps for as long as it lasts.
#[derive(Clone, Default)]
pub struct OpenProblems(BTreeMap<u64, Arc<ProblemView>>);

type Numbered = (u64, Arc<ProblemView>);

/// A problem that has appeared or gone.
pub struct ProblemChange<'a> {
    pub view: &'a ProblemView,
    pub is_raised: bool,
}

#[derive(Default)]
pub struct ProblemTracker {
    open: OpenProblems,
    next_number: u64,
}

impl ProblemTracker {
    /// Takes the problems that there are now, and returns them with their numbers and times.
    pub fn update(&mut self, problems: Vec<Problem>, now: SystemTime) -> &OpenProblems {
        let mut unmatched = BTreeSet::from_iter(problems);
        let open = &mut self.open.0;
        let mut gone: Vec<_> = open
            .extract_if(.., |_, view| !unmatched.remove(&view.problem))
            .collect();
        gone.retain(|(_, view)| has_changing_message(&view.problem.kind));
        for ((number, earlier), problem) in rewordings(&gone, &unmatched) {
            if !open.contains_key(number) && unmatched.remove(&problem) {
                let since = earlier.since.clone();
                open.insert(*number, Arc::new(ProblemView { problem, since }));
            }
        }
        for problem in unmatched {
            self.next_number += 1;
            let since = format_time(now);
            open.insert(self.next_number, Arc::new(ProblemView { problem, since }));
        }
        &self.open
    }
}

fn has_changing_message(kind: &str) -> bool {
    KINDS_WITH_CHANGING_MESSAGE.contains(&kind)
}

/// Pairs each problem that seems to have gone with the new ones that may be its new wording. Two
/// pools of a service, or two sources, may have the same kind of problem, so the pairs whose
/// messages begin most alike, figures apart, come first.
fn rewordings<'a>(gone: &'a [Numbered], new: &BTreeSet<Problem>) -> Vec<(&'a Numbered, Problem)> {
    let mut pairs = Vec::new();
    for earlier in gone {
        // Problems sort by kind, service and instance before their message.
        let subject = Problem {
            message: String::new(),
            ..earlier.1.problem.clone()
        };
        let alike = new.range::<Problem, _>(&subject..).take_while(|it| {
            it.kind == subject.kind
                && it.service == subject.service
                && it.instance == subject.instance
        });
        pairs.extend(alike.map(|problem| (earlier, problem.clone())));
    }
    pairs.sort_by_cached_key(|(earlier, problem)| {
        let bytes = without_digits(&earlier.1.problem).zip(without_digits(problem));
        Reverse(bytes.take_while(|(a, b)| a == b).count())
    });
    pairs
}

fn without_digits(problem: &Problem) -> impl Iterator<Item = u8> {
    problem.message.bytes().filter(|it| !it.is_ascii_digit())
}

impl OpenProblems {
    /// The problems in the order in which `/v1/problems` lists them.
    pub fn sorted(&self) -> Vec<ProblemView> {
        let mut views: Vec<_> = self.0.values().map(|it| ProblemView::clone(it)).collect();
        views.sort_by(|a, b| a.problem.cmp(&b.problem));
        views
    }

    /// The problems that have been cleared since `earlier`, and then those that have been raised.
    pub fn changes_since<'a>(&'a self, earlier: &'a Self) -> Vec<ProblemChange<'a>> {
        let mut changes = Vec::new();
        for (these, others, is_raised) in [(earlier, self, false), (self, earlier, true)] {
            for (number, view) in &these.0 {
                if !others.0.contains_key(number) {
                    changes.push(ProblemChange { view, is_raised });
                }
            }
        }
        changes
    }

    /// An event for each problem that this process will never see clear.
    pub(super) fn events_at_stop(&self, now: SystemTime) -> Vec<Event> {
        let event = |view: &Arc<ProblemView>| {
            let is_raised = false;
            let kind = &view.problem.kind;
            Event {
                message: format!("The problem {kind} was still open when this replica stopped."),
                state: Some("open".into()),
                ..ProblemChange { view, is_raised }.event(now)
            }
        };
        self.0.values().map(event).collect()
    }

    /// Leaves out the problems that are about one service.
    pub(super) fn remove_those_of_services(&mut self) {
        self.0.retain(|_, view| view.problem.service.is_none());
    }
}

impl ProblemChange<'_> {
    pub fn state(&self) -> &'static str {
        if self.is_raised { "raised" } else { "cleared" }
    }

    pub(super) fn event(&self, now: SystemTime) -> Event {
        let ProblemView { problem, since } = self.view;
        let (kind, state) = (&problem.kind, self.state());
        let place = problem.instance.as_ref().map(|id| format!(" on {id}"));
        let place = place.unwrap_or_default();
        let (time, message) = if self.is_raised {
            let cause = &problem.message;
            let message = format!("The problem {kind} was raised{place}: {cause}");
            (since.clone(), message)
        } else {
            let message = format!("The problem {kind} has cleared{place}.");
            (format_time(now), message)
        };
        Event {
            time,
            event: EventType::Problem,
            service: problem.service.clone().unwrap_or_default(),
            message,
            instance: problem.instance.clone(),
            state: Some(state.into()),
            kind: Some(kind.clone()),
            detail: (!self.is_raised).then(|| problem.message.clone()),
            ..Event::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn a_problem_whose_figures_change_stays_the_same_problem() {
        let mut tracker = ProblemTracker::default();
        let mut update = |second, problems: &[(&'static str, &str)]| {
            let problem = |&(kind, message): &(_, &str)| Problem::new(kind, message);
            let now = UNIX_EPOCH + Duration::from_secs(second);
            let problems = problems.iter().map(problem).collect();
            tracker.update(problems, now).clone()
        };
        let failing = "service-failing";
        update(1, &[(failing, "green: 50%")]);
        let before = update(
            2,
            &[
                ("bad-tag", "a"),
                (failing, "blue: 9%"),
                (failing, "green: 60%"),
            ],
        );
        let after = update(3, &[("bad-tag", "b"), (failing, "green: 70%")]);

        let changes = after.changes_since(&before);
        let changes = changes
            .iter()
            .map(|it| (it.state(), &*it.view.problem.message));
        let expected = [("cleared", "a"), ("cleared", "blue: 9%"), ("raised", "b")];
        assert_eq!(Vec::from_iter(changes), expected);
        let green = &after.sorted()[1];
        assert_eq!(green.problem.message, "green: 70%");
        assert_eq!(green.since, "1970-01-01T00:00:01.000Z");
    }
}
