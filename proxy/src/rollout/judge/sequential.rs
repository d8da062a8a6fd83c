//! A test of two proportions that may be looked at after every request.
//!
//! It is a mixture of likelihood ratios. For a candidate that is no worse, the chance that such a
//! mixture ever reaches `1 / level` is at most `level` (Ville's inequality). That holds only nearly
//! here, since each step's base rate is fitted and not known, so the simulation measures it.

/// How much worse the candidate may be, from what takes thousands of hits to see to what takes a few.
const ODDS_RATIOS: [f64; 5] = [1.1, 1.5, 3.0, 10.0, 100.0];

/// What it takes to condemn.
#[derive(Clone, Copy)]
pub struct Proof {
    /// The chance of condemning a tolerable candidate, however long it is watched.
    pub level: f64,
    /// The test takes requests to be independent, but one reset or stall hits several in a row.
    pub min_hits: f64,
}

/// Hits are the bad outcomes. They need not be whole, and are never more than `of`.
#[derive(Clone, Copy, Default)]
pub struct Sample {
    pub hits: f64,
    pub of: f64,
}

/// One step. Steps are never pooled, since both the share and the base rate differ between them.
#[derive(Clone, Copy, Default)]
pub struct Stratum {
    pub candidate: Sample,
    /// With the tolerance added to its hits.
    pub allowed: Sample,
}

/// The step since which the candidate is clearly worse.
///
/// The mixture is over that step too, so that good early steps do not excuse a bad later one.
pub fn worse_since(strata: &[Stratum], proof: Proof) -> Option<usize> {
    let (mut log_ratios, mut hits) = ([0.0; ODDS_RATIOS.len()], 0.0);
    let (mut evidence, mut likeliest) = (0.0, (0.0, 0));
    for (step, stratum) in strata.iter().enumerate().rev() {
        hits += stratum.candidate.hits;
        if stratum.tells_apart() {
            let if_alike = stratum.log_likelihood(1.0);
            for (sum, odds_ratio) in log_ratios.iter_mut().zip(ODDS_RATIOS) {
                *sum += stratum.log_likelihood(odds_ratio) - if_alike;
            }
        }
        if hits >= proof.min_hits {
            // 1/2, 1/6, 1/12 and so on add up to less than 1 for any number of steps.
            let weight = 1.0 / ((step + 1) * (step + 2) * ODDS_RATIOS.len()) as f64;
            let part = weight * log_ratios.iter().map(|it| it.exp()).sum::<f64>();
            evidence += part;
            if part > likeliest.0 {
                likeliest = (part, step);
            }
        }
    }
    (evidence >= 1.0 / proof.level).then_some(likeliest.1)
}

impl Stratum {
    fn tells_apart(&self) -> bool {
        let (ours, theirs) = (self.candidate, self.allowed);
        let hits = ours.hits + theirs.hits;
        ours.of > 0.0 && theirs.of > 0.0 && hits > 0.0 && hits < ours.of + theirs.of
    }

    /// At the base rate that fits best, if the candidate's odds are `odds_ratio` times the base's.
    fn log_likelihood(&self, odds_ratio: f64) -> f64 {
        let (ours, theirs) = (self.candidate, self.allowed);
        let hits = ours.hits + theirs.hits;
        // The best odds expect as many hits as there were: a * odds² + b * odds = hits.
        let a = odds_ratio * (ours.of + theirs.of - hits);
        let b = odds_ratio * (ours.of - hits) + theirs.of - hits;
        let root = (b * b + 4.0 * a * hits).sqrt();
        // Of the root's two forms, the one that does not cancel.
        let odds = match b > 0.0 {
            true => 2.0 * hits / (root + b),
            false => (root - b) / (2.0 * a),
        };
        ours.log_likelihood(odds * odds_ratio) + theirs.log_likelihood(odds)
    }
}

impl Sample {
    fn log_likelihood(self, odds: f64) -> f64 {
        self.hits * odds.ln() - self.of * odds.ln_1p()
    }
}
