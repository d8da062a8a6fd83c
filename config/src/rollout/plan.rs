//! A rollout's plan, such as `5,25,50 interval=1m`: its steps, and how much worse a candidate may
//! be.
//!
//! The same text form is used in the `tagway.rollout` tag and in the stored rollout.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Percent;
use crate::text::{
    format_duration, parse_duration, parse_option, split_list, split_words, unknown_name_error,
};

const MAX_STEPS: usize = 20;
const OPTIONS: [&str; 6] = [
    "interval",
    "min-requests",
    "confirm",
    "error-tolerance",
    "latency-tolerance",
    "latency-floor",
];

/// The steps and thresholds of a rollout.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct RolloutPlan {
    /// The candidate's share of traffic at each step. The list is rising, and never empty.
    pub steps: Vec<Percent>,
    /// The minimum duration of a step.
    pub interval: Duration,
    /// The minimum number of requests that the candidate must serve in a step.
    pub min_requests: u64,
    /// Whether promotion waits for an operator after the last step.
    pub confirm: bool,
    pub tolerance: Tolerance,
}

/// How much worse than the baseline a candidate may be.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Tolerance {
    /// The allowed increase in the error rate, in percentage points.
    pub errors: Percent,
    /// The allowed increase in latency, as a percentage of the baseline's.
    pub latency: Percent,
    /// An increase in latency below this is always allowed, whatever its percentage.
    pub latency_floor: Duration,
}

impl Default for RolloutPlan {
    fn default() -> Self {
        Self {
            steps: [500, 2500, 5000].map(Percent::hundredths).into(),
            interval: Duration::from_secs(60),
            min_requests: 100,
            confirm: false,
            tolerance: Tolerance {
                errors: Percent::hundredths(20),
                latency: Percent::hundredths(2500),
                latency_floor: Duration::from_millis(5),
            },
        }
    }
}

impl RolloutPlan {
    /// Returns this plan with the steps and options in `text` applied to it.
    pub fn amended(mut self, text: &str) -> Result<Self, String> {
        let words = split_words(text)?;
        let mut steps = Vec::new();
        for word in &words {
            match parse_option(word) {
                Some((name, value)) => self.set(&name, value)?,
                None => steps.extend(split_list(word).map(str::parse::<Percent>)),
            }
        }
        if !steps.is_empty() {
            self.steps = steps.into_iter().collect::<Result<_, _>>()?;
        }
        let first = self.steps[0].fraction();
        if self.steps.len() > MAX_STEPS || !self.steps.is_sorted_by(|a, b| a < b) || first == 0.0 {
            return Err(format!(
                "give up to {MAX_STEPS} rising percentages above 0, as in 5,25,50"
            ));
        }
        if first == 1.0 {
            return Err(
                "the first step must be below 100, or there is nothing to compare with".into(),
            );
        }
        Ok(self)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "interval" => self.interval = parse_duration(value)?,
            "min-requests" => {
                let count = value.parse().ok().filter(|count| *count > 0);
                self.min_requests = count.ok_or("min-requests= must be a whole number above 0")?;
            }
            "confirm" => {
                let flag = value.to_ascii_lowercase().parse();
                self.confirm = flag.map_err(|_| "confirm= must be true or false")?;
            }
            "error-tolerance" => self.tolerance.errors = value.parse()?,
            "latency-tolerance" => self.tolerance.latency = value.parse()?,
            "latency-floor" => self.tolerance.latency_floor = parse_duration(value)?,
            _ => return Err(unknown_name_error("option", name, &OPTIONS)),
        }
        Ok(())
    }
}

impl FromStr for RolloutPlan {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::default().amended(text)
    }
}

impl TryFrom<String> for RolloutPlan {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<RolloutPlan> for String {
    fn from(plan: RolloutPlan) -> Self {
        plan.to_string()
    }
}

/// Writes every option, so that a later change of the defaults does not alter a stored plan.
impl fmt::Display for RolloutPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps: Vec<_> = self
            .steps
            .iter()
            .map(|step| step.number().to_string())
            .collect();
        write!(
            f,
            "{} interval={} min-requests={} confirm={} error-tolerance={} latency-tolerance={} latency-floor={}",
            steps.join(","),
            format_duration(self.interval),
            self.min_requests,
            self.confirm,
            self.tolerance.errors.number(),
            self.tolerance.latency.number(),
            format_duration(self.tolerance.latency_floor),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_as_people_type_it_reads_like_a_clean_one_and_survives_storage() {
        let clean: RolloutPlan = "0.5,25,100 interval=90s min-requests=7".parse().unwrap();
        assert_eq!(
            " 0.5%, 25% ,100 Interval = 1m30s MIN_REQUESTS=7\r\n".parse(),
            Ok(clean.clone())
        );
        assert_eq!(clean.to_string().parse(), Ok(clean));
    }

    #[test]
    fn a_bad_plan_names_its_cause() {
        for (text, cause) in [
            ("50,25", "rising"),
            ("0,5", "above 0"),
            ("100", "below 100"),
            ("5,x", "not a percentage"),
            ("5 intervall=1m", "did you mean `interval`"),
            ("5 min-requests=0", "above 0"),
        ] {
            assert!(
                text.parse::<RolloutPlan>().unwrap_err().contains(cause),
                "{text}"
            );
        }
    }
}
