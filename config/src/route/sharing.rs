//! How another proxy would share a route's traffic. It holds until the service has a tagway policy.

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Sharing {
    /// Services that declare one route with the same group share it, and do not clash.
    pub group: String,
    pub weight: Weight,
    pub health: HealthRule,
}

/// One instance's part of the route. Fractions are served first, scaled down if they pass 1 or up
/// if there is nobody else, and relative weights share what is left.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Weight {
    Relative(u32),
    Fraction(f64),
    /// The fraction is divided among all the route's instances that have this `id`.
    Divided {
        fraction: f64,
        id: usize,
    },
}

/// Which instances count as healthy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum HealthRule {
    #[default]
    NoneCritical,
    AllPassing,
    /// One passing check of its own is enough, and an instance with no check has no route.
    OnePassing,
}
