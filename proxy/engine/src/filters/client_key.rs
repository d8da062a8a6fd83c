//! Extracts the key by which a guard tells clients apart: an address, a header or the host.
//!
//! The rate limit, the concurrency limit and `AllowBy` share this.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use tagway_config::ClientKey;
use tagway_wire::RequestHead;

use super::FilterContext;
use crate::client::{Client, forwarded_for_hops};
use crate::url::normalize_host;

/// The address that `key` selects. Returns `None` if the key is not an address, or the request has
/// no readable address there.
pub fn address(key: &ClientKey, client: &Client, request: &RequestHead) -> Option<IpAddr> {
    let trusted_hops =
        || forwarded_for_hops(&request.headers).take_while(|_| client.via_trusted_proxy);
    let address = match key {
        ClientKey::Address => Some(client.address),
        ClientKey::Peer => Some(client.peer.address),
        ClientKey::Hop(depth) => trusted_hops().nth(depth.get() - 1)?,
        ClientKey::LastHopOutside(proxies) => {
            trusted_hops().find(|hop| !hop.is_some_and(|hop| proxies.contains(hop)))?
        }
        ClientKey::Header(_) | ClientKey::Host => None,
    };
    address.filter(|address| !address.is_unspecified())
}

/// Hashes the request's key. All requests that lack the key count as one client.
pub fn hash(key: &ClientKey, seed: &RandomState, context: &FilterContext<'_>) -> u64 {
    let (client, request) = (context.client, context.request);
    match key {
        ClientKey::Header(name) => seed.hash_one(request.headers.get(name)),
        ClientKey::Host => seed.hash_one(normalize_host(request.host())),
        _ => address(key, client, request).map_or(0, |address| hash_address(seed, address)),
    }
}

/// Hashes an address. IPv6 addresses count by their /64, since one subscriber has a whole /64.
pub fn hash_address(seed: &RandomState, address: IpAddr) -> u64 {
    match address {
        IpAddr::V4(address) => seed.hash_one(address),
        IpAddr::V6(address) => seed.hash_one(address.to_bits() >> 64),
    }
}
