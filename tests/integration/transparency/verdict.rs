//! Judges one row. There are three ways to fail:
//!
//! - tagway does not do what the row expects.
//! - Both peers pass the row and agree on an aspect, and tagway differs with no reason given.
//! - The table is wrong: a peer does not pass the row, or the row expects what both contradict.

use std::collections::BTreeSet;

use futures::FutureExt;

use super::Protocol;
use super::aspects::{
    Aspects, CLOSED, CONNECTION, HUNG, KEPT, REPLIES, REQUESTS, STATUS, Seen, value,
};
use super::http1::THROUGH_TUNNEL;
use super::message::Message;
use super::proxies::Proxy;
use super::row::{Row, Step};

/// If one of these is wrong the rest follows from it, and would only bury it in the report.
const OUTCOME: [&str; 4] = [HUNG, REQUESTS, REPLIES, STATUS];
const FAULTS_SHOWN: usize = 8;

/// `None` if all is well. The peers are nginx and Traefik, in that order.
pub fn report(
    row: &Row,
    protocol: Protocol,
    peers: [&Aspects; 2],
    tagway: &Aspects,
) -> Option<String> {
    let sent = as_sent(row, protocol).aspects();
    let both_pass = peers.iter().all(|peer| passes(peer, &sent));
    let mut lines = Vec::new();
    for (proxy, peer) in [Proxy::Nginx, Proxy::Traefik].into_iter().zip(peers) {
        let is_excused = row.not_passed_by.contains(&proxy) && !peer.contains_key(HUNG);
        let was_asked = !peer.is_empty();
        if was_asked && !passes(peer, &sent) && !is_excused {
            let outcome = OUTCOME.map(|name| format!("{name} {}", value(peer, name)));
            let outcome = outcome.join(", ");
            lines.push(format!("TABLE: {proxy:?} does not pass it: {outcome}"));
        }
    }

    let mut names = BTreeSet::from_iter(row.expected.iter().map(|(name, _)| *name));
    for aspects in [&sent, peers[0], peers[1], tagway] {
        names.extend(aspects.keys().map(String::as_str));
    }
    names.retain(|name| is_compared(name, &sent, protocol));
    let mut faults = Vec::new();
    for name in names {
        let [nginx, traefik, got] = [peers[0], peers[1], tagway].map(|it| value(it, name));
        let is_listed = row.expected.iter().any(|(listed, _)| *listed == name);
        let may_differ = row.reason_to_differ.is_some() && (is_listed || row.is_stopped);
        let agreed = (both_pass && nginx == traefik && !may_differ).then_some(nginx);
        let expected = expected(row, &sent, name);
        if let (Some(agreed), Some(expected)) = (agreed, expected)
            && agreed != expected
        {
            let both = format!("both peers give `{agreed}`");
            lines.push(format!("TABLE: {name}: expects `{expected}`, but {both}"));
        } else if let Some(wanted) = agreed.or(expected).filter(|wanted| *wanted != got) {
            let [nginx, traefik] = peers.map(|peer| {
                let was_asked = !peer.is_empty();
                if was_asked {
                    value(peer, name)
                } else {
                    "(not asked)"
                }
            });
            let peers = format!("nginx `{nginx}`, Traefik `{traefik}`");
            faults.push((name, format!("{name}: `{got}`, not `{wanted}` ({peers})")));
        }
    }
    if !both_pass && is_fairly_refused(row, tagway) {
        faults.clear();
    }
    if faults.iter().any(|(name, _)| OUTCOME.contains(name)) {
        faults.retain(|(name, _)| OUTCOME.contains(name));
    }
    lines.extend(faults.into_iter().take(FAULTS_SHOWN).map(|(_, line)| line));

    let note = if both_pass { " (both peers pass)" } else { "" };
    let details = String::from_iter(lines.iter().map(|line| format!("    {line}\n")));
    (!lines.is_empty()).then(|| format!("{}{note}\n{details}", row.name))
}

/// Whether the instance got every request, and the client the instance's status for each.
fn passes(seen: &Aspects, sent: &Aspects) -> bool {
    let statuses = sent.keys().filter(|name| name.starts_with(STATUS));
    let mut names = statuses.map(String::as_str).chain(OUTCOME);
    names.all(|name| value(seen, name) == value(sent, name))
}

fn is_compared(name: &str, sent: &Aspects, protocol: Protocol) -> bool {
    // A proxy may add a date, and a length once it knows one. It must keep those that were sent.
    if name.contains("header date") || name.contains("header content-length") {
        return sent.contains_key(name);
    }
    // A listener with HTTP/3 announces it.
    if name.starts_with("reply header alt-svc") {
        return protocol != Protocol::Http3;
    }
    name != CONNECTION || protocol == Protocol::Http1
}

/// `None` if the row leaves the aspect open.
fn expected<'a>(row: &'a Row, sent: &'a Aspects, name: &str) -> Option<&'a str> {
    match row.expected.iter().rfind(|(listed, _)| *listed == name) {
        Some((_, stated)) => stated.as_deref(),
        None if row.is_stopped && name != HUNG => None,
        None => Some(value(sent, name)),
    }
}

fn is_fairly_refused(row: &Row, tagway: &Aspects) -> bool {
    let Some(status) = row.may_be_stopped_with else {
        return false;
    };
    let requests = if status == 502 { "1" } else { "0" };
    value(tagway, STATUS) == status.to_string()
        && value(tagway, REQUESTS) == requests
        && !tagway.contains_key(HUNG)
}

/// Returns what would be seen through a proxy that changed nothing but sloppy syntax.
fn as_sent(row: &Row, protocol: Protocol) -> Seen {
    let mut seen = Seen::default();
    for step in &row.steps {
        let mut request = step.request();
        if row.instance_replies_early {
            request.body.clear();
        } else if row.client_awaits_continue {
            seen.replies.push(Message {
                start: vec!["HTTP/1.1".into(), "100".into()],
                ..Message::default()
            });
        }
        seen.replies.extend(replies_as_sent(step, &request));
        seen.requests.push(request);
    }
    for message in seen.requests.iter_mut().chain(&mut seen.replies) {
        message.flaws.clear();
    }

    let (request, reply) = (seen.requests.last().unwrap(), seen.replies.last());
    let is_tunnel = reply.is_some_and(|reply| reply.status() == 101);
    let closes = request.lists("connection", "close")
        || (request.word(2) == b"HTTP/1.0" && !request.lists("connection", "keep-alive"))
        || reply.is_some_and(|reply| reply.is_cut_short);
    if protocol == Protocol::Http1 && !is_tunnel && !row.instance_replies_early {
        seen.connection = Some(if closes { CLOSED } else { KEPT });
    }
    seen
}

fn replies_as_sent(step: &Step, request: &Message) -> Vec<Message> {
    let rest = step.rest_of_reply.as_deref().unwrap_or_default();
    let script = [&step.reply, rest].concat();
    let read = async {
        let (mut bytes, mut replies) = (&script[..], Vec::new());
        while let Some(mut reply) = Message::read_head(&mut bytes).await {
            reply.read_reply_body(&mut bytes, request).await;
            if reply.status() == 101 {
                reply.body = [bytes, &step.body, THROUGH_TUNNEL].concat();
            }
            let is_final = !reply.is_interim();
            replies.push(reply);
            if is_final {
                break;
            }
        }
        replies
    };
    read.now_or_never().expect("memory is always ready")
}
