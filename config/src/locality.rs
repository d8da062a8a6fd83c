//! How near a datacenter is.

#[derive(Debug, Clone, Copy)]
pub struct Locality<'a> {
    /// With none named, every datacenter that is not in `failover` is local.
    pub local: Option<&'a str>,
    pub failover: &'a [String],
}

impl Locality<'_> {
    /// Zero for the local datacenter, and for an instance that has none.
    pub fn distance(&self, datacenter: &str) -> usize {
        let is_it = |name: &str| name.eq_ignore_ascii_case(datacenter);
        match self.failover.iter().position(|name| is_it(name)) {
            _ if datacenter.is_empty() || self.local.is_some_and(is_it) => 0,
            Some(place) => place + 1,
            None if self.local.is_none() => 0,
            None => self.failover.len() + 1,
        }
    }
}
