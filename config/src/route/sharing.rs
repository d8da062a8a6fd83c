//! How Fabio or Traefik would share a route's traffic among instances.
//!
//! Routes from those dialects keep their own proxy's weights and health rules, until the service
//! gets a tagway policy.

/// One instance's membership in a route that came from another proxy's tags.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Sharing {
    /// Services that declare the same route with the same group share it, and do not clash.
    pub group: String,
    pub weight: Weight,
    pub health: HealthRule,
}

/// One instance's share of a route. Fractions are served first, and relative weights share the
/// rest. Fractions are scaled down if their sum exceeds 1, and up if no instance has a relative
/// weight.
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

/// The rule for which instances count as healthy.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum HealthRule {
    /// An instance is healthy unless a check is critical.
    #[default]
    NoneCritical,
    /// An instance is healthy only if all its checks pass.
    AllPassing,
    /// One passing check of the instance's own is enough, and an instance with no check has no
    /// route.
    OnePassing,
}
