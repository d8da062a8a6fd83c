//! The addresses that an instance's host name resolves to.
//!
//! With several addresses, connects race in the manner of Happy Eyeballs (RFC 8305), and the winner
//! is tried first the next time.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::sleep;

/// The RFC's recommended delay between connection attempts, and its lower limit.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const MIN_ATTEMPT_DELAY: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Addresses {
    primary: SocketAddr,
    /// All addresses, in the order in which they are tried. `None` if there is only the primary
    /// one.
    several: ArcSwapOption<Vec<SocketAddr>>,
    removals: AtomicU32,
}

impl Addresses {
    pub(super) fn new(primary: SocketAddr) -> Self {
        Self {
            primary,
            several: ArcSwapOption::empty(),
            removals: AtomicU32::new(0),
        }
    }

    /// Applies a new DNS result. The address that last worked stays first, if it is still listed.
    pub fn set(&self, all: &[SocketAddr]) {
        let before = self.several.load_full();
        if all.len() > 1 {
            let order = try_order(all, self.preferred());
            self.several.store(Some(Arc::new(order)));
        } else if before.is_some() {
            self.several.store(None);
        }
        if before.is_some_and(|before| before.iter().any(|address| !all.contains(address))) {
            self.removals.fetch_add(1, Ordering::Release);
        }
    }

    /// Counts the DNS results that dropped an address. Older connections may lead to that address.
    pub(super) fn removals(&self) -> u32 {
        self.removals.load(Ordering::Acquire)
    }

    /// The address that last accepted a connection, or else the first to try.
    pub fn preferred(&self) -> SocketAddr {
        let several = self.several.load();
        several.as_ref().map_or(self.primary, |order| order[0])
    }

    /// Connects to any address, starting them so that each is tried within `budget`. The caller
    /// enforces that timeout.
    pub(super) async fn connect(&self, budget: Duration) -> io::Result<TcpStream> {
        let Some(order) = self.several.load_full() else {
            return TcpStream::connect(self.primary).await;
        };
        let (socket, winner) = Box::pin(race(&order, budget)).await?;
        if winner != order[0] {
            self.several.rcu(|current| {
                let reordered = |all: &Arc<Vec<_>>| Arc::new(try_order(all, winner));
                current.as_ref().map(reordered)
            });
        }
        Ok(socket)
    }
}

/// Orders `all` with `first` in front, if it is among them. IPv4 and IPv6 then alternate, since one
/// family may be wholly broken.
fn try_order(all: &[SocketAddr], first: SocketAddr) -> Vec<SocketAddr> {
    let mut rest = all.to_vec();
    rest.sort_by_key(|address| *address != first);
    let mut order: Vec<SocketAddr> = Vec::with_capacity(rest.len());
    while !rest.is_empty() {
        let of_other_family = order.last().and_then(|last| {
            rest.iter()
                .position(|next| next.is_ipv4() != last.is_ipv4())
        });
        order.push(rest.remove(of_other_family.unwrap_or(0)));
    }
    order
}

/// Starts the next attempt when one fails or has had its head start. The first to connect wins.
async fn race(order: &[SocketAddr], budget: Duration) -> io::Result<(TcpStream, SocketAddr)> {
    let delay = (budget / (order.len() as u32 + 1)).clamp(MIN_ATTEMPT_DELAY, ATTEMPT_DELAY);
    let attempt = |address| async move { (TcpStream::connect(address).await, address) };
    let mut untried = order.iter().copied();
    let mut attempts = FuturesUnordered::new();
    let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
    loop {
        attempts.extend(untried.next().map(attempt));
        let ended = tokio::select! {
            ended = attempts.next() => ended,
            () = sleep(delay), if untried.len() > 0 => continue,
        };
        match ended {
            None => return Err(failure),
            Some((Ok(socket), address)) => return Ok((socket, address)),
            // Prefer to report a refusal, which says more about the instance than an unreachable
            // family does.
            Some((Err(_), _)) if failure.kind() == ErrorKind::ConnectionRefused => {}
            Some((Err(cause), _)) => failure = cause,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[test]
    fn the_families_alternate_after_the_preferred_address() {
        let all = ["10.0.0.1:1", "10.0.0.2:1", "[fd00::1]:1", "[fd00::2]:1"];
        let [a, b, x, y] = all.map(|address| address.parse().unwrap());
        assert_eq!(try_order(&[a, b, x, y], a), [a, x, b, y]);
        assert_eq!(try_order(&[a, b, x, y], y), [y, a, x, b]);
        assert_eq!(try_order(&[a, b], x), [a, b]);
    }

    #[tokio::test]
    async fn the_address_that_worked_is_preferred_until_it_leaves_the_answer() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let live = listener.local_addr().unwrap();
        let [dead, other] = [2, 3].map(|host| SocketAddr::from(([127, 0, 0, host], live.port())));
        let addresses = Addresses::new(dead);
        addresses.set(&[dead, live]);
        addresses.connect(Duration::from_secs(2)).await.unwrap();
        addresses.set(&[dead, other, live]);
        assert_eq!(addresses.preferred(), live);

        addresses.set(&[dead, other]);
        let failure = addresses.connect(Duration::from_secs(2)).await.unwrap_err();
        assert_eq!(failure.kind(), ErrorKind::ConnectionRefused);
    }
}
