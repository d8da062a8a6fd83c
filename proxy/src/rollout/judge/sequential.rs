//! A sequential test of two proportions, whose result may be read after every request.
//!
//! The test is a mixture of likelihood ratios. For a candidate that is no worse, the chance that
//! such a mixture ever reaches `1 / level` is at most `level` (Ville's inequality). Here that holds
//! only approximately, since each step's base rate is fitted and not known, so `simulation.rs`
//! measures it.

/// The alternatives in the mixture: how many times worse the candidate's odds may be. The first
/// takes thousands of hits to detect, and the last only a few.
const ODDS_RATIOS: [f64; 5] = [1.1, 1.5, 3.0, 10.0, 100.0];

/// How much evidence counts as a regression.
#[derive(Clone, Copy)]
pub struct Threshold {
    /// The chance of failing a tolerable candidate, however long it is watched.
    pub level: f64,
    /// The fewest hits that can count. The test takes requests to be independent, but one reset or
    /// stall hits several in a row.
    pub min_hits: f64,
}

/// A proportion. Hits are the bad outcomes; they need not be whole, and never exceed `total`.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub hits: f64,
    pub total: f64,
}

/// The samples of one step. Steps are never pooled, since both the share and the base rate differ
/// between them.
#[derive(Clone, Copy, Default)]
pub struct Stratum {
    pub candidate: Sample,
    /// The baseline's sample, with the tolerance added to its hits.
    pub allowed: Sample,
}

/// Returns the step since which the candidate is clearly worse, if there is one.
///
/// The mixture is over that step too, so that good early steps do not excuse a bad later one.
pub fn worse_since(strata: &[Stratum], threshold: Threshold) -> Option<usize> {
    let mut log_ratios = [0.0; ODDS_RATIOS.len()];
    let mut hits = 0.0;
    let mut evidence = 0.0;
    let mut largest_part = 0.0;
    let mut likeliest_step = 0;
    for (step, stratum) in strata.iter().enumerate().rev() {
        hits += stratum.candidate.hits;
        if stratum.is_informative() {
            let if_alike = stratum.log_likelihood(1.0);
            for (sum, odds_ratio) in log_ratios.iter_mut().zip(ODDS_RATIOS) {
                *sum += stratum.log_likelihood(odds_ratio) - if_alike;
            }
        }
        if hits >= threshold.min_hits {
            // 1/2, 1/6, 1/12 and so on add up to less than 1 for any number of steps.
            let weight = 1.0 / ((step + 1) * (step + 2) * ODDS_RATIOS.len()) as f64;
            let part = weight * log_ratios.iter().map(|it| it.exp()).sum::<f64>();
            evidence += part;
            if part > largest_part {
                largest_part = part;
                likeliest_step = step;
            }
        }
    }
    (evidence >= 1.0 / threshold.level).then_some(likeliest_step)
}

impl Stratum {
    /// Whether both sides have requests, and the outcomes are not all the same.
    fn is_informative(&self) -> bool {
        let (candidate, baseline) = (self.candidate, self.allowed);
        let hits = candidate.hits + baseline.hits;
        candidate.total > 0.0
            && baseline.total > 0.0
            && hits > 0.0
            && hits < candidate.total + baseline.total
    }

    /// The log-likelihood at the base rate that fits best, if the candidate's odds are `odds_ratio`
    /// times the base's.
    fn log_likelihood(&self, odds_ratio: f64) -> f64 {
        let (candidate, baseline) = (self.candidate, self.allowed);
        let hits = candidate.hits + baseline.hits;
        // The best odds expect as many hits as there were: a * odds² + b * odds = hits.
        let a = odds_ratio * (candidate.total + baseline.total - hits);
        let b = odds_ratio * (candidate.total - hits) + baseline.total - hits;
        let root = (b * b + 4.0 * a * hits).sqrt();
        // The quadratic formula has two forms. This picks the one in which no terms cancel.
        let odds = if b > 0.0 {
            2.0 * hits / (root + b)
        } else {
            (root - b) / (2.0 * a)
        };
        candidate.log_likelihood(odds * odds_ratio) + baseline.log_likelihood(odds)
    }
}

impl Sample {
    fn log_likelihood(self, odds: f64) -> f64 {
        self.hits * odds.ln() - self.total * odds.ln_1p()
    }
}
