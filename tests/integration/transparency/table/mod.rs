//! The table of exchanges, written with the builder in `row`. rustfmt skips the rows, to keep each
//! one compact.

mod bodies;
mod connections;
mod replies;
mod requests;

use std::collections::BTreeSet;

use super::row::Row;

const HELLO_IN_CHUNKS: &str = "5\r\nhello\r\n0\r\n\r\n";

pub fn rows() -> Vec<Row> {
    let sections = [
        requests::versions(),
        requests::targets(),
        requests::hosts(),
        requests::methods(),
        requests::headers(),
        bodies::lengths(),
        bodies::chunks(),
        bodies::expectations(),
        replies::status_lines(),
        replies::interim(),
        replies::headers(),
        replies::without_bodies(),
        replies::framing(),
        connections::reuse(),
        connections::early_replies(),
        connections::upgrades(),
    ];
    let rows = Vec::from_iter(sections.into_iter().flatten());
    let mut names = BTreeSet::new();
    for row in &rows {
        assert!(names.insert(row.name), "two rows are called {}", row.name);
    }
    rows
}

/// Bytes with no short period, so that a piece that is lost or repeated shows.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn in_chunks(body: &[u8], size: usize) -> Vec<u8> {
    let mut chunks = Vec::new();
    for chunk in body.chunks(size) {
        chunks.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    chunks.extend(b"0\r\n\r\n");
    chunks
}

fn many_headers(count: usize) -> String {
    Vec::from_iter((0..count).map(|number| format!("X-{number}: {number}"))).join("\r\n")
}
