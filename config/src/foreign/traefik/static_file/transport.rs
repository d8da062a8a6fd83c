//! Translates the entry points' timeouts and limits.
//!
//! tagway has one value of each for all listeners. The most generous one is taken, so that no
//! request is cut off that Traefik served.

use std::collections::BTreeMap;
use std::time::Duration;

use super::keys::Keys;
use crate::text::format_duration;

/// The longest duration that tagway takes. It stands in for Traefik's 0.
const NO_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// Each timeout under `transport.respondingTimeouts`, with tagway's key and Traefik's default.
const TIMEOUTS: [(&str, &[&str], Duration); 3] = [
    (
        "readTimeout",
        &["limits", "read_timeout"],
        Duration::from_secs(60),
    ),
    (
        "idleTimeout",
        &["limits", "idle_timeout"],
        Duration::from_secs(180),
    ),
    ("writeTimeout", &["timeout"], NO_LIMIT),
];
const LIFE_CYCLE: [(&str, &[&str]); 2] = [
    ("requestAcceptGraceTimeout", &["shutdown_delay"]),
    ("graceTimeOut", &["drain_timeout"]),
];
const SIZES: [(&str, &[&str]); 2] = [
    ("http.maxHeaderBytes", &["limits", "header_size"]),
    ("http2.maxConcurrentStreams", &["limits", "http2_streams"]),
];

/// The greatest value so far for each of tagway's keys.
#[derive(Default)]
pub(super) struct Transports {
    durations: BTreeMap<&'static [&'static str], Duration>,
    sizes: BTreeMap<&'static [&'static str], i64>,
}

impl Transports {
    /// Takes one entry point's keys.
    pub fn read(&mut self, keys: &mut Keys) -> Result<(), String> {
        for (key, own, default) in TIMEOUTS {
            let key = format!("transport.respondingTimeouts.{key}");
            let line = keys.line_of(&key);
            let written = keys.duration(&key)?;
            if written.is_some_and(|limit| !limit.is_zero()) {
                let effect = "tagway limits the time without any data, by the longest such timeout of all entry points";
                keys.difference(line, &key, effect);
            }
            let limit = written.map_or(default, |it| if it.is_zero() { NO_LIMIT } else { it });
            self.raise(own, limit);
        }
        for (key, own) in LIFE_CYCLE {
            if let Some(period) = keys.duration(&format!("transport.lifeCycle.{key}"))? {
                self.raise(own, period);
            }
        }
        for (key, own) in SIZES {
            if let Some(size) = keys.number(key)?.filter(|size| *size > 0) {
                let greatest = self.sizes.entry(own).or_default();
                *greatest = size.max(*greatest);
            }
        }
        if keys.flag("reusePort")? == Some(true) {
            keys.out.set(&["reuse_port"], true);
        }
        keys.differ(
            &[
                "transport.keepAliveMaxRequests",
                "transport.keepAliveMaxTime",
            ],
            "tagway keeps a client's connection open for as long as it is in use",
        );
        for key in [
            "transport.respondingTimeouts",
            "transport.lifeCycle",
            "transport",
        ] {
            keys.discard_if_empty(key);
        }
        Ok(())
    }

    fn raise(&mut self, key: &'static [&'static str], value: Duration) {
        let greatest = self.durations.entry(key).or_default();
        *greatest = value.max(*greatest);
    }

    /// Sets tagway's keys, except those that another part of the file has set.
    pub fn write(mut self, root: &mut Keys) {
        // Traefik never closes an idle WebSocket.
        self.raise(&["limits", "stream_timeout"], NO_LIMIT);
        for (key, duration) in self.durations {
            let text = if duration == NO_LIMIT {
                "365d".to_owned()
            } else {
                format_duration(duration)
            };
            if root.out.get(key).is_none() {
                root.out.set(key, text);
            }
        }
        for (key, size) in self.sizes {
            root.out.set(key, size);
        }
    }
}
