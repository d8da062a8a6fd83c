//! Terminates TLS on a TCP route, with the route's TLS options.

use std::io;

use pingora_core::protocols::l4::stream::Stream as Socket;
use tagway_config::{FilterRef, RequiredTls, TlsOptions};

use crate::exchange::Exchange;
use crate::tls::{Alpn, Handshake};
use crate::transport::Io;

/// Does the handshake for the route that `exchange` has picked.
pub async fn end_tls(exchange: &Exchange<'_>, socket: Socket) -> io::Result<Box<dyn Io>> {
    let filters = exchange.dispatch.iter().flat_map(|it| it.filters());
    let required: Vec<RequiredTls> = filters
        .filter_map(FilterRef::required_tls)
        .cloned()
        .collect();
    let name = required.first().map(|it| it.name.as_str());
    let name = name.unwrap_or(TlsOptions::DEFAULT_NAME).to_owned();
    let engine = exchange.engine;
    let challenge_for = |host| engine.tls_challenge(host);
    let handshake = engine
        .tls
        .handshake(socket, Alpn::None, |_| name, challenge_for);
    match handshake.await {
        // The route's instances may disagree on the options, and the client must meet them all.
        Handshake::Done(stream, session)
            if required.iter().all(|it| session.meets(&it.options)) =>
        {
            Ok(stream)
        }
        _ => Err(io::ErrorKind::InvalidData.into()),
    }
}
