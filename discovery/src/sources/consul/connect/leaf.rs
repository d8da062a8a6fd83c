//! Follows tagway's leaf certificate and the mesh's roots, and keeps both in the state folder.
//!
//! The agent makes the key and renews the leaf. It answers the blocking query when the leaf nears
//! its expiry or the root has changed. A read that fails leaves the last certificates in place.

use std::sync::Arc;
use std::time::Duration;

use reqwest::{StatusCode, Url};
use serde::{Deserialize, Serialize};
use tagway_config::Secret;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::api::backoff::TokenBucket;
use crate::api::{ApiError, or_default};
use crate::feed::Feed;
use crate::files::state_file::{StateFile, Syntax};
use crate::sources::consul::client::Client;
use crate::sources::consul::cursor::Cursor;

const FILE_NAME: &str = "connect.json";
const FORMAT: u32 = 1;
const FILE_PROBLEM: &str = "connect/file";
/// A short wait lets an agent that hangs show soon.
const WATCH_WAIT: Duration = Duration::from_secs(10);
/// How often a process that does not own the state folder looks whether it does now.
const OWNER_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// All that tagway needs for mutual TLS in the mesh. Certificates are in PEM.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConnectCredentials {
    /// The leaf, followed by the certificates that link it to the roots.
    pub chain: String,
    pub key: Secret,
    /// Every root, whether active or not.
    pub roots: String,
    pub intermediates: String,
}

/// The last certificates that Consul gave, and whether it still answers.
#[derive(Clone, Default)]
pub struct LeafStatus {
    leaf: Followed<Leaf>,
    roots: Followed<Roots>,
}

/// The state of one blocking query.
#[derive(Clone, Default)]
struct Followed<T> {
    last_good: Option<T>,
    /// How the last read went. `None` until the first has ended.
    outcome: Option<Result<(), String>>,
}

/// Consul's answer, whose field names are also the stored format. It has no `Debug`, for the key.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Leaf {
    #[serde(rename = "CertPEM")]
    chain: String,
    #[serde(rename = "PrivateKeyPEM")]
    key: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Roots {
    #[serde(deserialize_with = "or_default")]
    roots: Vec<Root>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Root {
    root_cert: String,
    #[serde(default, deserialize_with = "or_default")]
    intermediate_certs: Vec<String>,
}

/// The content of the file. The field names are a stored format.
#[derive(Serialize, Deserialize)]
struct Saved {
    /// The agent and the service that the leaf is for. A leaf for any other is never used.
    origin: (String, String),
    leaf: Leaf,
    roots: Roots,
}

impl LeafStatus {
    pub fn credentials(&self) -> Option<ConnectCredentials> {
        let leaf = self.leaf.last_good.as_ref()?;
        let roots = self.roots.last_good.as_ref()?.roots.iter();
        let intermediates = roots.clone().flat_map(|root| &root.intermediate_certs);
        Some(ConnectCredentials {
            chain: leaf.chain.clone(),
            key: Secret::new(&leaf.key)?,
            roots: join_pem(roots.map(|root| &root.root_cert)),
            intermediates: join_pem(intermediates),
        })
    }

    /// Why the leaf or the roots cannot be read at the moment.
    pub fn failure(&self) -> Option<&str> {
        let outcomes = [&self.leaf.outcome, &self.roots.outcome];
        let mut outcomes = outcomes.into_iter().flatten();
        outcomes.find_map(|outcome| outcome.as_ref().err().map(String::as_str))
    }

    /// Whether the first reads of both have ended, well or badly.
    pub fn is_settled(&self) -> bool {
        self.leaf.outcome.is_some() && self.roots.outcome.is_some()
    }
}

fn join_pem<'a>(certificates: impl Iterator<Item = &'a String>) -> String {
    let certificates: Vec<_> = certificates.map(|pem| pem.trim()).collect();
    certificates.join("\n")
}

impl<T> Followed<T> {
    fn record(&mut self, read: Result<T, String>) {
        self.outcome = Some(read.map(|value| self.last_good = Some(value)));
    }
}

/// Starts the tasks that follow and save the certificates of the service `name`.
pub(super) fn follow(client: Arc<Client>, feed: &Feed, name: &str) -> watch::Receiver<LeafStatus> {
    let origin = (client.scope(), name.to_owned());
    let file = feed.state_dir();
    let file = file.map(|folder| StateFile::new(&folder, FILE_NAME, Syntax::Json, FORMAT));
    let restored = file.as_ref().map(|file| restore(file, &origin, feed));
    let (sender, status) = watch::channel(restored.unwrap_or_default());
    if let Some(file) = file {
        tokio::spawn(keep_saved(file, origin, feed.clone(), status.clone()));
    }
    tokio::spawn(follow_leaf(client.clone(), name.to_owned(), sender.clone()));
    tokio::spawn(follow_roots(client, sender));
    status
}

async fn follow_leaf(client: Arc<Client>, name: String, status: watch::Sender<LeafStatus>) {
    let url = client.url(["agent", "connect", "ca", "leaf", &name]);
    let mut cursor = cursor("the Connect leaf", url);
    loop {
        let read = cursor.next::<Leaf>(&client, WATCH_WAIT).await;
        let read = read.map_err(|error| with_advice(&error, &name));
        status.send_modify(|status| status.leaf.record(read));
    }
}

async fn follow_roots(client: Arc<Client>, status: watch::Sender<LeafStatus>) {
    let url = client.url(["agent", "connect", "ca", "roots"]);
    let mut cursor = cursor("the Connect roots", url);
    loop {
        let read = match cursor.next::<Roots>(&client, WATCH_WAIT).await {
            Ok(roots) if roots.roots.is_empty() => Err("Consul's CA has no root yet".to_owned()),
            read => read.map_err(|error| error.to_string()),
        };
        status.send_modify(|status| status.roots.record(read));
    }
}

fn cursor(subject: &'static str, url: Url) -> Cursor {
    let rate_limit = TokenBucket::new(Duration::from_millis(250), 4);
    Cursor::new(subject, url, rate_limit)
}

fn with_advice(error: &ApiError, name: &str) -> String {
    if error.has_status(StatusCode::FORBIDDEN) {
        let rule = format!("service \"{name}\" {{ policy = \"write\" }}");
        format!("{error}; the token needs service:write, so add {rule} to its policy")
    } else {
        error.to_string()
    }
}

fn restore(file: &StateFile, origin: &(String, String), feed: &Feed) -> LeafStatus {
    let mut status = LeafStatus::default();
    match file.read::<Saved>() {
        Ok(Some(saved)) if saved.origin == *origin => {
            status.leaf.last_good = Some(saved.leaf);
            status.roots.last_good = Some(saved.roots);
        }
        Ok(_) => {}
        Err(_) => {
            // The parser's own message might quote the key.
            let error = file.error("is damaged, unreadable or of another format".to_owned());
            let problem = error.problem("it is replaced once Consul has given a leaf");
            feed.set_problem(FILE_PROBLEM, Some(problem));
        }
    }
    status
}

/// Writes the file whenever it differs from the certificates, while this process owns the folder.
async fn keep_saved(
    file: StateFile,
    origin: (String, String),
    feed: Feed,
    mut status: watch::Receiver<LeafStatus>,
) {
    loop {
        let LeafStatus { leaf, roots } = status.borrow_and_update().clone();
        if !feed.may_save() {
            sleep(OWNER_POLL_INTERVAL).await;
            continue;
        }
        if let Some((leaf, roots)) = leaf.last_good.zip(roots.last_good) {
            let (file, origin) = (file.clone(), origin.clone());
            let saved = Saved {
                origin,
                leaf,
                roots,
            };
            let write = spawn_blocking(move || file.write_if_different(&file.encode(&saved)?));
            let error = write.await.ok().and_then(Result::err);
            let problem = error.map(|it| it.problem("a start while Consul is down has no leaf"));
            feed.set_problem(FILE_PROBLEM, problem);
        }
        // Each read ends within its wait and counts as a change, so a failed write is tried again.
        if status.changed().await.is_err() {
            return;
        }
    }
}
