//! Writes log lines from a thread of its own, so that no request waits for a disk.
//!
//! Both the access log and the event log use a [`Spool`]. Its queue is bounded, and lines that do
//! not fit are dropped and counted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use super::Count;

const MAX_QUEUED_BYTES: usize = 4 << 20;
/// Linux never interleaves a write of up to this size with another writer's on the same pipe.
const BATCH_BYTES: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Destination {
    Stdout,
    Stderr,
    File(PathBuf),
}

type Output = Box<dyn Write + Send>;

impl Destination {
    fn open(&self) -> io::Result<Output> {
        Ok(match self {
            Self::Stdout => Box::new(io::stdout()),
            Self::Stderr => Box::new(io::stderr()),
            Self::File(path) => {
                let mut options = File::options();
                Box::new(options.append(true).create(true).mode(0o640).open(path)?)
            }
        })
    }

    /// Whether the destination is a named pipe. Opening a pipe blocks until it has a reader, so the
    /// writer thread opens it.
    fn is_fifo(&self) -> bool {
        matches!(self, Self::File(path) if fs::metadata(path).is_ok_and(|of| of.file_type().is_fifo()))
    }
}

enum Message {
    Line(Vec<u8>),
    Reopen,
    /// Asks for a confirmation once all earlier lines are written.
    Flush(Sender<()>),
}

#[derive(Default)]
struct SpoolStats {
    queued_bytes: AtomicUsize,
    dropped: Count,
}

/// The sending end of a log's queue.
pub struct Spool {
    queue: Sender<Message>,
    stats: Arc<SpoolStats>,
}

impl Spool {
    pub fn start(name: &'static str, destination: Destination) -> io::Result<Self> {
        let (queue, messages) = channel();
        let stats = Arc::<SpoolStats>::default();
        let writer = Writer {
            name,
            output: (!destination.is_fifo())
                .then(|| destination.open())
                .transpose()?,
            destination,
            stats: stats.clone(),
            batch: Vec::new(),
            failing: false,
        };
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || writer.run(&messages))?;
        Ok(Self { queue, stats })
    }

    /// Drops the line if the queue is full.
    pub fn push(&self, line: Vec<u8>) {
        let (queued, size) = (&self.stats.queued_bytes, line.capacity());
        if queued.fetch_add(size, Relaxed) + size > MAX_QUEUED_BYTES {
            queued.fetch_sub(size, Relaxed);
            return self.stats.dropped.add(1);
        }
        self.send(Message::Line(line));
    }

    /// Reopens the file by its path, after log rotation.
    pub fn reopen(&self) {
        self.send(Message::Reopen);
    }

    /// Waits until the queued lines are written, for `FLUSH_TIMEOUT` at most.
    pub fn finish(&self) {
        let (confirm, confirmed) = channel();
        self.send(Message::Flush(confirm));
        let _ = confirmed.recv_timeout(FLUSH_TIMEOUT);
    }

    pub fn dropped(&self) -> u64 {
        self.stats.dropped.get()
    }

    fn send(&self, message: Message) {
        // The writer runs for as long as this sender lives.
        let _ = self.queue.send(message);
    }
}

/// The thread that takes lines off the queue and writes them in batches.
struct Writer {
    name: &'static str,
    destination: Destination,
    output: Option<Output>,
    stats: Arc<SpoolStats>,
    batch: Vec<u8>,
    /// The last write failed. Further failures are not logged until a write succeeds.
    failing: bool,
}

impl Writer {
    fn run(mut self, messages: &Receiver<Message>) {
        let mut reported = 0;
        for first in messages {
            for message in std::iter::once(first).chain(messages.try_iter()) {
                self.handle(message);
            }
            self.write_batch();
            let dropped = self.stats.dropped.get();
            if dropped > reported && !self.failing {
                tracing::warn!(lines = dropped - reported, "the {} lost lines", self.name);
                reported = dropped;
            }
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Line(line) => {
                if self.batch.len() + line.len() > BATCH_BYTES {
                    self.write_batch();
                }
                self.batch.extend_from_slice(&line);
                self.stats.queued_bytes.fetch_sub(line.capacity(), Relaxed);
            }
            Message::Reopen => {
                self.write_batch();
                match self.destination.open() {
                    Ok(output) => self.output = Some(output),
                    Err(cause) => tracing::warn!(%cause, "the {} keeps its old file", self.name),
                }
            }
            Message::Flush(confirm) => {
                self.write_batch();
                let _ = confirm.send(());
            }
        }
    }

    fn write_batch(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        let written = self.try_write();
        if let Err(cause) = &written {
            let lines = self.batch.iter().filter(|byte| **byte == b'\n').count();
            self.stats.dropped.add(lines as u64);
            if !self.failing {
                tracing::warn!(%cause, "the {} cannot be written", self.name);
            }
        }
        self.failing = written.is_err();
        self.batch.clear();
    }

    fn try_write(&mut self) -> io::Result<()> {
        let output = match &mut self.output {
            Some(output) => output,
            unopened => unopened.insert(self.destination.open()?),
        };
        output.write_all(&self.batch)
    }
}
