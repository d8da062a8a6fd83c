//! Tests the HTTP engine from outside. Each test plays both the client and the instance.

/// Makes a test of each function for every pairing of a client's and an instance's HTTP version.
macro_rules! for_every_pair {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            pair!($test, http1_to_http1, Http1, Http1);
            pair!($test, http1_to_http2, Http1, Http2);
            pair!($test, http2_to_http1, Http2, Http1);
            pair!($test, http2_to_http2, Http2, Http2);
            pair!($test, http3_to_http1, Http3, Http1);
            pair!($test, http3_to_http2, Http3, Http2);
        }
    )+};
}

/// As `for_every_pair`, with an HTTP/1.1 instance only.
macro_rules! for_every_client {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            pair!($test, http1, Http1, Http1);
            pair!($test, http2, Http2, Http1);
            pair!($test, http3, Http3, Http1);
        }
    )+};
}

/// As `for_every_pair`, with an HTTP/1.1 client only.
macro_rules! for_both_instances {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            pair!($test, to_http1, Http1, Http1);
            pair!($test, to_http2, Http1, Http2);
        }
    )+};
}

macro_rules! pair {
    ($test:ident, $name:ident, $client:ident, $instance:ident) => {
        #[tokio::test]
        async fn $name() {
            use crate::engine::rig::{Pair, Version};
            let (client, instance) = (Version::$client, Version::$instance);
            super::$test(Pair { client, instance }).await;
        }
    };
}

mod broken_replies;
mod chunks;
mod compression;
mod duplex;
mod fast_path_setting;
mod forwarded_port;
mod grpc;
mod http2_frames;
mod http2_streams;
mod http3_frames;
mod http3_streams;
mod idle_connections;
mod interim_and_trailers;
mod invariants;
mod logins;
mod mirrors;
mod picking;
mod pipelining;
mod records;
mod retries;
mod rig;
mod timeouts;
mod upgrades;
