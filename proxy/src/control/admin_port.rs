//! Keeps routes from leading to tagway's own admin listener.
//!
//! A registration with the admin listener's address would publish the admin API on a public
//! listener. The tag cache finds such an instance with [`leads_to`], and it gets no traffic.

use std::net::{IpAddr, SocketAddr};

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;
use tokio::sync::{mpsc, oneshot};

/// Tells the reconciler where the admin listener is, which is known only once it is bound.
#[derive(Clone)]
pub struct AdminPort(pub(super) mpsc::Sender<(SocketAddr, oneshot::Sender<()>)>);

impl AdminPort {
    /// Returns once no route leads to `admin`.
    pub async fn withhold(&self, admin: SocketAddr) -> anyhow::Result<()> {
        let (done, published) = oneshot::channel();
        self.0.send((admin, done)).await?;
        Ok(published.await?)
    }
}

/// Whether a connection from this host to `target` would arrive at the listener bound to `admin`.
/// If the host's addresses are not known, any may be one of them.
pub(super) fn leads_to(target: SocketAddr, admin: SocketAddr, host: Option<&[IpAddr]>) -> bool {
    let (ip, bound) = (target.ip().to_canonical(), admin.ip().to_canonical());
    let is_this_host = || ip.is_loopback() || host.is_none_or(|own| own.contains(&ip));
    target.port() == admin.port()
        && (ip == bound || ip.is_unspecified() || (bound.is_unspecified() && is_this_host()))
}

/// The addresses of this host's interfaces. `None` if the kernel does not list them.
pub(super) fn host_addresses() -> Option<Vec<IpAddr>> {
    let ip = |own: SockaddrStorage| {
        let v4 = own.as_sockaddr_in().map(|own| own.ip().into());
        v4.or(own.as_sockaddr_in6().map(|own| own.ip().into()))
    };
    let interfaces = getifaddrs().ok()?;
    Some(interfaces.filter_map(|it| ip(it.address?)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_that_reach_the_listener_lead_to_it() {
        for (target, admin, expected) in [
            ("127.0.0.1:9", "127.0.0.1:9", true),
            ("[::ffff:127.0.0.1]:9", "127.0.0.1:9", true),
            ("0.0.0.0:9", "127.0.0.1:9", true),
            ("127.0.0.2:9", "0.0.0.0:9", true),
            ("127.0.0.1:9", "[::]:9", true),
            ("127.0.0.2:9", "127.0.0.1:9", false),
            ("127.0.0.1:8", "0.0.0.0:9", false),
            ("203.0.113.77:9", "0.0.0.0:9", false),
        ] {
            let leads = leads_to(target.parse().unwrap(), admin.parse().unwrap(), Some(&[]));
            assert_eq!(leads, expected, "{target} {admin}");
        }
    }

    #[test]
    fn every_address_of_this_host_leads_to_a_listener_on_all_of_them() {
        let own = getifaddrs()
            .unwrap()
            .filter_map(|i| Some(i.address?.as_sockaddr_in()?.ip()));
        let admin = "0.0.0.0:9".parse().unwrap();
        assert_eq!(
            own.map(|ip| leads_to((ip, 9).into(), admin, host_addresses().as_deref()))
                .min(),
            Some(true)
        );
    }
}
