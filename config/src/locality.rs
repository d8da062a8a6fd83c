//! Ranks datacenters for failover.
//!
//! A pool uses its nearest instances: first the local datacenter, then those in `failover` in
//! order, and then any other.

/// The local datacenter, and the order of failover to others.
#[derive(Debug, Clone, Copy)]
pub struct Locality<'a> {
    /// The local datacenter. If it is `None`, every datacenter that is not in `failover` is local.
    pub local: Option<&'a str>,
    pub failover: &'a [String],
}

impl Locality<'_> {
    /// Returns the rank of `datacenter`, where lower is nearer. The rank is 0 for the local
    /// datacenter, and for the empty name.
    pub fn distance(&self, datacenter: &str) -> usize {
        let is_same = |name: &str| name.eq_ignore_ascii_case(datacenter);
        if datacenter.is_empty() || self.local.is_some_and(is_same) {
            return 0;
        }
        match self.failover.iter().position(|name| is_same(name)) {
            Some(position) => position + 1,
            None if self.local.is_none() => 0,
            None => self.failover.len() + 1,
        }
    }
}
