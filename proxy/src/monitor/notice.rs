//! Keeps a problem's message up to date without filling the log.
//!
//! Each new wording is logged, and shares and check outputs change all the time. So a [`Notice`]
//! waits twice as long after each new wording before it accepts another.

use tagway_config::Problem;

use super::window::Second;

const FIRST_PAUSE: Second = 2;
const MAX_PAUSE: Second = 60;

/// A problem that is listed.
pub struct Notice {
    pub problem: Problem,
    written: Second,
    pause: Second,
}

impl Notice {
    /// Lists `problem` in `slot`, unless the wording there is too recent to replace.
    pub fn post(slot: &mut Option<Self>, now: Second, problem: Problem) {
        let pause = match slot {
            Some(old) if old.problem == problem || now < old.written + old.pause => return,
            Some(old) => MAX_PAUSE.min(old.pause * 2),
            None => FIRST_PAUSE,
        };
        *slot = Some(Self {
            problem,
            written: now,
            pause,
        });
    }
}
