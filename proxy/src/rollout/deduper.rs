//! Picks the views of a rollout that are worth showing to someone who follows it.
//!
//! `/v1/events` and `tagway rollout --watch` poll the view, whose figures change with every
//! request. They show a view only when the rollout has moved on, or has a new reason.

use super::RolloutView;
use super::view::WaitReason;

/// Remembers the last view that was shown.
#[derive(Default, PartialEq)]
pub struct EventDeduper {
    position: Position,
    waits_for: Option<WaitReason>,
    /// The reason without its digits. It is only ever compared with the next one.
    reason: String,
}

/// Which rollout a view shows, and how far that has come.
#[derive(Default, PartialEq)]
struct Position {
    started: String,
    phase: String,
    step: usize,
}

impl EventDeduper {
    /// Returns true if `view` is worth showing, and then remembers it as shown.
    pub fn update(&mut self, view: &RolloutView) -> bool {
        let next = Self {
            position: Position {
                started: view.started.clone(),
                phase: view.phase.clone(),
                step: view.step,
            },
            waits_for: view.waits_for,
            reason: view.reason.replace(|c: char| c.is_ascii_digit(), ""),
        };
        // Between the end of a wait for traffic and the next step, the step's first reason returns.
        let is_about_to_step = next.position == self.position
            && self.waits_for == Some(WaitReason::Traffic)
            && view.waits_for.is_none()
            && view.seconds >= view.interval_seconds
            && view.step_requests >= view.min_requests;
        if is_about_to_step || next == *self {
            return false;
        }
        *self = next;
        true
    }
}
#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn running(step: usize, served: u64, reason: &str) -> RolloutView {
        let side = json!({"name": "", "requests": 0, "errors": 0});
        let view = json!({
            "service": "shop", "phase": "running", "live": true, "held": false, "reason": reason,
            "step": step, "steps": [], "percent": 5, "seconds": 2, "interval_seconds": 1,
            "step_requests": served, "min_requests": 10, "plan": "", "started": "",
            "candidate": side, "baseline": side,
        });
        serde_json::from_value(view).unwrap()
    }

    #[test]
    fn neither_new_figures_nor_the_end_of_a_wait_are_shown() {
        let waiting = |waits_for, served| RolloutView {
            waits_for: Some(waits_for),
            ..running(1, served, &format!("it waits, and has served {served}"))
        };
        let mut deduper = EventDeduper::default();
        for (view, is_shown) in [
            (running(1, 0, "it began"), true),
            (waiting(WaitReason::Traffic, 3), true),
            (waiting(WaitReason::Traffic, 4), false),
            (running(1, 10, "it began"), false),
            (waiting(WaitReason::Health, 10), true),
            (running(2, 0, "the step at 5% has passed"), true),
            (running(3, 0, "the step at 25% has passed"), true),
        ] {
            assert_eq!(deduper.update(&view), is_shown, "{view:?}");
        }
    }
}
