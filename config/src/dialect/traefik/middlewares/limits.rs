//! Traefik's limiting middlewares: `ipallowlist`, `ratelimit`, `inflightreq` and `buffering`.
//!
//! The first three identify a client by an IP strategy or a source criterion, which becomes a
//! [`ClientKey`].

use std::num::{NonZeroU8, NonZeroU32, NonZeroUsize};
use std::time::Duration;

use http::StatusCode;

use super::FieldReader;
use crate::{ClientKey, FilterSpec, Rate};

type Filters = Result<Vec<FilterSpec>, String>;

const SECOND: Duration = Duration::from_secs(1);

/// Reads the IP strategy under the key `at`. A depth takes precedence over excluded addresses.
fn ip_strategy(fields: &mut FieldReader<'_>, at: &str) -> Result<Option<ClientKey>, String> {
    let is_named = fields.flag(at)?;
    let depth = fields.number::<isize>(&format!("{at}.depth"))?;
    let excluded = fields.networks(&format!("{at}.excludedips"))?;
    let hop = depth.and_then(|depth| NonZeroUsize::new(depth.try_into().ok()?));
    let key = hop
        .map(ClientKey::Hop)
        .or(excluded.map(ClientKey::LastHopOutside));
    Ok(key.or((is_named || depth.is_some()).then_some(ClientKey::Peer)))
}

/// Reads `sourcecriterion`, which says what a limit is counted by.
fn criterion(fields: &mut FieldReader<'_>, default: ClientKey) -> Result<ClientKey, String> {
    let subnet = "sourcecriterion.ipstrategy.ipv6subnet";
    if fields.number::<u8>(subnet)?.is_some_and(|bits| bits != 64) {
        fields.ignore(subnet, "IPv6 clients are counted by their /64");
    }
    let keys = [
        ip_strategy(fields, "sourcecriterion.ipstrategy")?,
        fields
            .header("sourcecriterion.requestheadername")?
            .map(ClientKey::Header),
        fields
            .flag("sourcecriterion.requesthost")?
            .then_some(ClientKey::Host),
    ];
    let mut keys = keys.into_iter().flatten();
    match (keys.next(), keys.next()) {
        (key, None) => Ok(key.unwrap_or(default)),
        _ => Err(fields.error("sourcecriterion", "must name only one criterion")),
    }
}

pub fn allow_list(fields: &mut FieldReader<'_>) -> Filters {
    let networks = fields.networks("sourcerange")?;
    let refusal = fields.parsed("rejectstatuscode", "from 200 to 599", |text| {
        let code = match text.parse::<u16>().ok()? {
            0 => 403,
            code @ 200..=599 => code,
            _ => return None,
        };
        StatusCode::from_u16(code).ok()
    })?;
    let key = ip_strategy(fields, "ipstrategy")?.unwrap_or(ClientKey::Peer);
    let mut networks = networks.ok_or_else(|| fields.error("sourcerange", "is missing"))?;
    // Traefik ignores the subnet if it finds the client by `excludedips`.
    if let Some(bits) = fields.number::<NonZeroU8>("ipstrategy.ipv6subnet")?
        && !matches!(key, ClientKey::LastHopOutside(_))
    {
        networks = networks.by_ipv6_subnet(bits.get());
    }
    Ok(vec![FilterSpec::AllowBy {
        key,
        networks,
        refusal: refusal.unwrap_or(StatusCode::FORBIDDEN),
    }])
}

pub fn rate(fields: &mut FieldReader<'_>) -> Filters {
    let key = criterion(fields, ClientKey::Peer)?;
    let period = fields
        .duration("period")?
        .filter(|period| !period.is_zero());
    let burst = fields.number("burst")?.and_then(NonZeroU32::new);
    if !fields.table("redis").is_empty() {
        fields.ignore("redis", "each tagway counts for itself");
    }
    let Some(average) = fields.number("average")?.and_then(NonZeroU32::new) else {
        return Ok(Vec::new());
    };
    let interval = period.unwrap_or(SECOND) / average.get();
    Ok(vec![FilterSpec::Rate(Rate {
        key,
        interval,
        burst: burst.unwrap_or(NonZeroU32::MIN),
        patience: interval.min(SECOND) / 2,
    })])
}

pub fn in_flight(fields: &mut FieldReader<'_>) -> Filters {
    Ok(vec![FilterSpec::InFlight {
        key: criterion(fields, ClientKey::Host)?,
        limit: fields.number("amount")?.unwrap_or(0),
    }])
}

pub fn buffering(fields: &mut FieldReader<'_>) -> Filters {
    let limit = fields.number::<i64>("maxrequestbodybytes")?;
    for field in [
        "memrequestbodybytes",
        "memresponsebodybytes",
        "retryexpression",
    ] {
        fields.text(field);
    }
    if fields.number::<i64>("maxresponsebodybytes")? > Some(0) {
        fields.ignore("maxresponsebodybytes", "responses of any size are streamed");
    }
    fields.note_difference(
        "bodies are streamed, and only `maxrequestbodybytes` applies, within `limits.body_size`",
    );
    let limit = limit.filter(|bytes| *bytes > 0).map(i64::unsigned_abs);
    Ok(Vec::from_iter(limit.map(FilterSpec::BodyLimit)))
}
