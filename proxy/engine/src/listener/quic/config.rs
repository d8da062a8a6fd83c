//! quinn's settings, which give a QUIC connection the bounds that an HTTP/2 connection has.

use std::time::Duration;

use quinn::{IdleTimeout, ServerConfig, TransportConfig, VarInt};
use tagway_config::Limits;

use crate::listener::multiplexing::{CONNECTION_WINDOW, STREAM_WINDOW};
use crate::tls::QuicTls;

/// How many new clients may wait for the accept loop, and how many bytes they may send meanwhile.
const MAX_INCOMING: usize = 4096;
const INCOMING_BUFFER_SIZE: u64 = 64 << 10;
const INCOMING_BUFFER_SIZE_TOTAL: u64 = 16 << 20;
/// quinn sets memory aside for every stream that a client may open.
const MAX_REQUEST_STREAMS: u32 = 4096;
/// HTTP/3 needs three unidirectional streams, and a client may try out extensions on more.
const MAX_UNIDIRECTIONAL_STREAMS: u32 = 8;
/// QUIC's idle timeout ends a connection without a word. It is longer than `limits.idle_timeout` by
/// this much, so that the client gets a GOAWAY first.
const IDLE_TIMEOUT_MARGIN: Duration = Duration::from_secs(5);

/// The settings of the endpoint. Each connection gets a copy, with its own TLS and [`transport`].
pub fn server(tls: &QuicTls) -> ServerConfig {
    let mut config = ServerConfig::with_crypto(tls.for_endpoint());
    config
        .max_incoming(MAX_INCOMING)
        .incoming_buffer_size(INCOMING_BUFFER_SIZE)
        .incoming_buffer_size_total(INCOMING_BUFFER_SIZE_TOTAL);
    config
}

pub fn transport(limits: &Limits) -> TransportConfig {
    let streams = limits.http2_streams.get().min(MAX_REQUEST_STREAMS);
    let idle_timeout = limits.idle_timeout.saturating_add(IDLE_TIMEOUT_MARGIN);
    let mut config = TransportConfig::default();
    config
        .max_concurrent_bidi_streams(VarInt::from_u32(streams))
        .max_concurrent_uni_streams(VarInt::from_u32(MAX_UNIDIRECTIONAL_STREAMS))
        .stream_receive_window(VarInt::from_u32(STREAM_WINDOW))
        .receive_window(VarInt::from_u32(CONNECTION_WINDOW))
        .send_window(CONNECTION_WINDOW.into())
        .max_idle_timeout(IdleTimeout::try_from(idle_timeout).ok())
        .datagram_receive_buffer_size(None);
    config
}
