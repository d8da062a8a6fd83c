//! Watches the htpasswd files that tags name, and sends their contents to the reconciler.
//!
//! Each file is polled by a thread of its own, so a hung mount stalls nothing else. A task beside
//! each thread reports a timeout if the thread goes quiet.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tagway_config::UsersFile;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// A thread that hangs in the kernel counts until it returns, even if no tag names its file any more.
const MAX_THREADS: usize = 1024;

/// The file, or why it is unusable.
pub type Content = Result<Arc<UsersFile>, String>;
/// The config's `tag_file_dirs`, which limits where the files may be.
type Folders = Option<Vec<PathBuf>>;

/// A file's first content, or a change in it.
pub struct FileUpdate {
    pub path: String,
    pub content: Content,
}

/// The running watchers, one for each path.
pub struct FileWatchers {
    folders: Folders,
    running: HashMap<String, AbortOnDropHandle<()>>,
    threads: Arc<Semaphore>,
    sender: mpsc::Sender<FileUpdate>,
    updates: mpsc::Receiver<FileUpdate>,
}

impl Default for FileWatchers {
    fn default() -> Self {
        let (sender, updates) = mpsc::channel(16);
        Self {
            folders: None,
            running: HashMap::new(),
            threads: Arc::new(Semaphore::new(MAX_THREADS)),
            sender,
            updates,
        }
    }
}

impl FileWatchers {
    /// Starts and stops watchers, so that exactly the files in `paths` are watched.
    pub fn sync(&mut self, paths: Vec<String>, folders: &Folders) {
        let mut before = std::mem::take(&mut self.running);
        if self.folders != *folders {
            self.folders.clone_from(folders);
            before.clear();
        }
        for path in paths {
            let watcher = before.remove(&path).unwrap_or_else(|| {
                let (threads, sender) = (self.threads.clone(), self.sender.clone());
                let task = watch(path.clone(), folders.clone(), threads, sender);
                AbortOnDropHandle::new(tokio::spawn(task))
            });
            self.running.insert(path, watcher);
        }
    }

    /// Waits for a file's first content, or a change in it.
    pub async fn changed(&mut self) -> Option<FileUpdate> {
        self.updates.recv().await
    }
}

/// Starts the file's thread, and passes on each result that differs from the one before.
async fn watch(
    path: String,
    folders: Folders,
    threads: Arc<Semaphore>,
    updates: mpsc::Sender<FileUpdate>,
) {
    let report = async |content| {
        let path = path.clone();
        updates.send(FileUpdate { path, content }).await.ok();
    };
    let mut polls = loop {
        match start_polling(path.clone(), folders.clone(), &threads) {
            Ok(polls) => break polls,
            Err(cause) => report(Err(cause.to_string())).await,
        }
        tokio::time::sleep(READ_TIMEOUT).await;
    };
    let mut reported = None;
    loop {
        let content = match timeout(READ_TIMEOUT, polls.recv()).await {
            Ok(Some(content)) => content,
            Ok(None) => return,
            Err(_) => Err(format!("its disk has not answered for {READ_TIMEOUT:?}")),
        };
        if !reported.as_ref().is_some_and(|old| is_same(old, &content)) {
            reported = Some(content.clone());
            report(content).await;
        }
    }
}

fn is_same(a: &Content, b: &Content) -> bool {
    match (a, b) {
        (Ok(a), Ok(b)) => Arc::ptr_eq(a, b),
        _ => a == b,
    }
}

/// Starts a thread that sends the file's content after every poll, until the receiver is dropped.
fn start_polling(
    path: String,
    folders: Folders,
    threads: &Arc<Semaphore>,
) -> io::Result<mpsc::Receiver<Content>> {
    let permit = threads.clone().try_acquire_owned().map_err(|_| {
        io::Error::other(format!("all services' tags may name {MAX_THREADS} files"))
    })?;
    let (sender, polls) = mpsc::channel(1);
    let thread = std::thread::Builder::new().name("users-file".into());
    thread.spawn(move || {
        poll(&path, folders.as_deref(), &sender);
        drop(permit);
    })?;
    Ok(polls)
}

fn poll(path: &str, folders: Option<&[PathBuf]>, sender: &mpsc::Sender<Content>) {
    let mut content: Option<Content> = None;
    let mut last_seen = None;
    let mut last_read = None;
    while !sender.is_closed() {
        let version = UsersFile::version(path, folders).ok();
        // `htpasswd` rewrites a file in place, so a change counts once it has stood for one interval.
        let is_stable = content.is_none() || version == last_seen;
        if is_stable && (version.is_none() || version != last_read) {
            match UsersFile::read(path, folders) {
                Ok(file) => {
                    content = Some(Ok(Arc::new(file)));
                    last_read.clone_from(&version);
                }
                Err(cause) if cause.kind() == ErrorKind::Interrupted => {}
                Err(cause) => {
                    content = Some(Err(cause.to_string()));
                    last_read = None;
                }
            }
        }
        last_seen = version;
        if let Some(content) = &content {
            sender.blocking_send(content.clone()).ok();
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}
