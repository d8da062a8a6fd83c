//! Which of a rollout's views are worth telling to someone who follows it.

use super::RolloutView;
use super::view::{WAITS_FOR_HEALTH, WAITS_FOR_TRAFFIC};

/// What a follower has last been told.
#[derive(Default, PartialEq)]
pub struct Told {
    /// The rollout's start, phase and step.
    place: (String, String, usize),
    /// The reason without its figures, which move with every request.
    gist: String,
}

impl Told {
    /// Whether `view` is worth telling. If so, it counts as told from now on.
    pub fn update(&mut self, view: &RolloutView) -> bool {
        let next = Self {
            place: (view.started.clone(), view.phase.clone(), view.step),
            gist: view.reason.replace(|c: char| c.is_ascii_digit(), ""),
        };
        // Between the end of a wait and the next step, the step's first reason shows again.
        let is_lull = next.place == self.place
            && self.gist.starts_with(WAITS_FOR_TRAFFIC)
            && view.seconds >= view.interval_seconds
            && view.step_requests >= view.min_requests
            && ![WAITS_FOR_TRAFFIC, WAITS_FOR_HEALTH]
                .iter()
                .any(|wait| view.reason.starts_with(wait));
        if is_lull || next == *self {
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
    fn neither_new_figures_nor_the_end_of_a_wait_are_news() {
        let waits = |served| format!("{WAITS_FOR_TRAFFIC}: it has served {served}");
        let mut told = Told::default();
        for (view, is_news) in [
            (running(1, 0, "it began"), true),
            (running(1, 3, &waits(3)), true),
            (running(1, 4, &waits(4)), false),
            (running(1, 10, "it began"), false),
            (running(1, 10, WAITS_FOR_HEALTH), true),
            (running(2, 0, "the step at 5% has passed"), true),
            (running(3, 0, "the step at 25% has passed"), true),
        ] {
            assert_eq!(told.update(&view), is_news, "{view:?}");
        }
    }
}
