//! A bounded queue of lines and the thread that writes them, so that no caller waits for a disk.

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
/// Linux never mixes a write of up to this size with another writer's to the same pipe.
const BATCH_BYTES: usize = 4096;
const WAIT_AT_EXIT: Duration = Duration::from_secs(2);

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

    /// Opening one waits until it has a reader.
    fn is_fifo(&self) -> bool {
        matches!(self, Self::File(path) if fs::metadata(path).is_ok_and(|of| of.file_type().is_fifo()))
    }
}

enum Message {
    Line(Vec<u8>),
    Reopen,
    Confirm(Sender<()>),
}

#[derive(Default)]
struct Tally {
    queued_bytes: AtomicUsize,
    dropped: Count,
}

pub struct Spool {
    queue: Sender<Message>,
    tally: Arc<Tally>,
}

impl Spool {
    pub fn start(name: &'static str, destination: Destination) -> io::Result<Self> {
        let (queue, messages) = channel();
        let tally = Arc::<Tally>::default();
        let writer = Writer {
            name,
            output: (!destination.is_fifo())
                .then(|| destination.open())
                .transpose()?,
            destination,
            tally: tally.clone(),
            batch: Vec::new(),
            failing: false,
        };
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || writer.run(&messages))?;
        Ok(Self { queue, tally })
    }

    /// Drops the line if the queue is full.
    pub fn push(&self, line: Vec<u8>) {
        let (queued, size) = (&self.tally.queued_bytes, line.capacity());
        if queued.fetch_add(size, Relaxed) + size > MAX_QUEUED_BYTES {
            queued.fetch_sub(size, Relaxed);
            return self.tally.dropped.add(1);
        }
        self.send(Message::Line(line));
    }

    /// Later lines go to whichever file has the path by then.
    pub fn reopen(&self) {
        self.send(Message::Reopen);
    }

    /// Waits, but not for long, until the lines so far are written.
    pub fn finish(&self) {
        let (confirm, confirmed) = channel();
        self.send(Message::Confirm(confirm));
        let _ = confirmed.recv_timeout(WAIT_AT_EXIT);
    }

    pub fn dropped(&self) -> u64 {
        self.tally.dropped.get()
    }

    fn send(&self, message: Message) {
        // The writer runs for as long as this sender lives.
        let _ = self.queue.send(message);
    }
}

struct Writer {
    name: &'static str,
    destination: Destination,
    output: Option<Output>,
    tally: Arc<Tally>,
    batch: Vec<u8>,
    failing: bool,
}

impl Writer {
    fn run(mut self, messages: &Receiver<Message>) {
        let mut reported = 0;
        for first in messages {
            for message in std::iter::once(first).chain(messages.try_iter()) {
                self.take(message);
            }
            self.write_batch();
            let dropped = self.tally.dropped.get();
            if dropped > reported && !self.failing {
                tracing::warn!(lines = dropped - reported, "the {} lost lines", self.name);
                reported = dropped;
            }
        }
    }

    fn take(&mut self, message: Message) {
        match message {
            Message::Line(line) => {
                if self.batch.len() + line.len() > BATCH_BYTES {
                    self.write_batch();
                }
                self.batch.extend_from_slice(&line);
                self.tally.queued_bytes.fetch_sub(line.capacity(), Relaxed);
            }
            Message::Reopen => {
                self.write_batch();
                match self.destination.open() {
                    Ok(output) => self.output = Some(output),
                    Err(cause) => tracing::warn!(%cause, "the {} keeps its old file", self.name),
                }
            }
            Message::Confirm(confirm) => {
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
            self.tally.dropped.add(lines as u64);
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
