//! Whether a candidate is clearly worse than its baseline. It is pure, and may be asked at any time.

use tagway_config::Tolerance;

use super::Period;

/// The reason in plain words, if the evidence of the steps so far condemns the candidate.
pub fn condemn(_periods: &[Period], _tolerance: &Tolerance) -> Option<String> {
    None
}
