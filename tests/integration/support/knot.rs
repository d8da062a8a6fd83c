//! Knot, an authoritative DNS server, on loopback.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use tempfile::TempDir;

use super::{Port, Process, Signal, eventually, tool};

/// A key for HMAC-SHA256 that may update every zone.
#[derive(Clone, Copy)]
pub struct TsigKey {
    pub name: &'static str,
    /// In base64.
    pub secret: &'static str,
}

pub struct Knot {
    pub process: Process,
    port: Port,
    folder: TempDir,
}

impl Knot {
    /// Serves each zone, which is a name and its records in the syntax of a zone file. Every zone
    /// also gets its SOA and NS records, and a default TTL of one second.
    pub async fn start(port: Port, zones: &[(&str, &str)], key: Option<TsigKey>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (path, number) = (folder.path(), port.number());
        let mut config = format!(
            "server:\n  rundir: {path:?}\n  listen: 127.0.0.1@{number}\n  \
             udp-workers: 1\n  tcp-workers: 1\n  background-workers: 1\n\
             log:\n  - target: stderr\n    any: info\n\
             database:\n  storage: {path:?}\n"
        );
        let mut acl = "";
        if let Some(TsigKey { name, secret }) = key {
            config += &format!(
                "key:\n  - id: {name}\n    algorithm: hmac-sha256\n    secret: {secret}\n\
                 acl:\n  - id: update\n    key: {name}\n    action: update\n"
            );
            acl = "    acl: update\n";
        }
        config += &format!(
            "template:\n  - id: default\n    storage: {path:?}\n    journal-content: none\n{acl}zone:\n"
        );
        for (zone, records) in zones {
            config += &format!("  - domain: {zone}\n");
            write_zone(&folder, zone, records);
        }
        fs::write(path.join("knot.conf"), config).unwrap();
        let mut command = Command::new(tool("knotd"));
        command.arg("--config").arg(path.join("knot.conf"));
        let process = Process::spawn(command);
        let knot = Self {
            process,
            port,
            folder,
        };
        let is_ready =
            async || knot.loads() >= zones.len() && knot.process.log().contains("server started");
        eventually("Knot to load its zones", is_ready).await;
        knot
    }

    pub fn address(&self) -> SocketAddr {
        self.port.address()
    }

    /// The zone as it stands, with a line for each record. Knot writes it after each update.
    pub fn zone(&self, zone: &str) -> String {
        fs::read_to_string(self.folder.path().join(format!("{zone}.zone"))).unwrap()
    }

    /// Replaces the records of a zone, and waits until they are served.
    pub async fn replace_zone(&mut self, zone: &str, records: &str) {
        let loads = self.loads();
        write_zone(&self.folder, zone, records);
        self.process.signal(Signal::SIGHUP);
        eventually("Knot to load the zone", async || self.loads() > loads).await;
    }

    fn loads(&self) -> usize {
        self.process.log().matches("] loaded, serial").count()
    }
}

fn write_zone(folder: &TempDir, zone: &str, records: &str) {
    let text = format!(
        "$ORIGIN {zone}.\n$TTL 1\n@ SOA ns hostmaster 1 60 60 600 1\n@ NS ns\nns A 127.0.0.1\n{records}\n"
    );
    fs::write(folder.path().join(format!("{zone}.zone")), text).unwrap();
}
