//! Stores the audit trail as pages in a ring.
//!
//! New entries go to the open page, by check-and-set. A full page is copied to its slot in the
//! ring, over the oldest page, and never changes again. The open page lists the closed ones, so a
//! replica reads each of those only once.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tagway_discovery::{Record, SharedStore, StoreError, Version};
use tokio::time::sleep;

use super::entry::AuditEntry;

pub const PAGE_LEN: usize = 25;
pub const SLOTS: u64 = 40;
const FOLDER: &str = "pages";
pub const OPEN_KEY: &str = "pages/open";
const MAX_PARALLEL_READS: usize = 8;
/// In each round of a race one replica wins, so this allows for many that write at once.
const MAX_CONFLICTS: u32 = 50;
const MAX_CONFLICT_PAUSE: Duration = Duration::from_millis(30);

/// A page as it is stored. The field names are a stored format.
#[derive(Clone, Serialize, Deserialize)]
struct Page {
    id: PageId,
    /// The closed pages that come before this one, oldest first.
    earlier: Vec<PageId>,
    entries: Vec<AuditEntry>,
}

impl Record for Page {
    const FORMAT: u32 = 1;
}

/// A page's number, and a random tag. The tag tells pages apart when the numbers repeat, as they do
/// after the store has lost its data.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct PageId(u64, u32);

impl PageId {
    fn number(self) -> u64 {
        self.0
    }

    /// The key of the slot in which the page lies once it is closed.
    fn slot(self) -> String {
        format!("{FOLDER}/{:02}", self.number() % SLOTS)
    }
}

impl Page {
    /// An empty page that follows `earlier`, and lists those of them that still have their slots.
    fn after(mut earlier: Vec<PageId>) -> Self {
        let number = earlier.last().map_or(0, |id| id.number().wrapping_add(1));
        earlier.drain(..earlier.len().saturating_sub(SLOTS as usize));
        Self {
            id: PageId(number, fastrand::u32(..)),
            earlier,
            entries: Vec::new(),
        }
    }
}

/// The entries that could be read, oldest page first.
pub struct Contents {
    pub entries: Vec<AuditEntry>,
    /// How many pages are damaged or missing.
    pub lost_pages: usize,
}

/// The pages as this replica last saw them.
#[derive(Default)]
struct Cache {
    open: Option<Page>,
    /// `None` stands for a page that is damaged or missing.
    closed: BTreeMap<PageId, Option<Vec<AuditEntry>>>,
}

/// The open page as it was found in the store.
struct OpenPage {
    page: Page,
    version: Version,
    /// If true, `page` is a new page that takes the damaged one's place.
    is_damaged: bool,
}

pub struct Ring {
    store: SharedStore,
    cache: Mutex<Cache>,
}

impl Ring {
    pub fn new(store: SharedStore) -> Self {
        Self {
            store,
            cache: Mutex::default(),
        }
    }

    /// Reads the open page, and those closed pages that this replica has not read before.
    pub async fn read(&self) -> Result<Contents, StoreError> {
        let open = self.open_page().await?;
        let mut unread = open.page.earlier.clone();
        unread.retain(|id| !self.cache.lock().closed.contains_key(id));
        self.cache.lock().open = Some(open.page.clone());
        stream::iter(unread)
            .map(|id| self.read_closed(id))
            .buffer_unordered(MAX_PARALLEL_READS)
            .try_collect::<()>()
            .await?;
        let mut cache = self.cache.lock();
        let mut contents = cache.contents(&open.page);
        contents.lost_pages += usize::from(open.is_damaged);
        cache.forget_overwritten();
        Ok(contents)
    }

    /// The entries that this replica last read or wrote.
    pub fn last_copy(&self) -> Vec<AuditEntry> {
        let cache = self.cache.lock();
        let contents = cache.open.as_ref().map(|open| cache.contents(open));
        contents.map(|it| it.entries).unwrap_or_default()
    }

    /// Stores as many of the first `entries` as the open page has room for, and returns their
    /// number.
    pub async fn append(&self, entries: &[AuditEntry]) -> Result<usize, StoreError> {
        for _ in 0..MAX_CONFLICTS {
            if let Some(stored) = self.try_append(entries).await? {
                return Ok(stored);
            }
            sleep(MAX_CONFLICT_PAUSE.mul_f64(fastrand::f64())).await;
        }
        let cause = "other replicas kept writing first";
        Err(StoreError::Unavailable(cause.into()))
    }

    /// Returns `None` if another replica wrote first.
    async fn try_append(&self, entries: &[AuditEntry]) -> Result<Option<usize>, StoreError> {
        let open = self.open_page().await?;
        let mut page = open.page;
        // A write whose answer was lost may have arrived since.
        let is_stored = |entry: &&AuditEntry| page.entries.iter().any(|it| it.id == entry.id);
        let stored = entries.iter().take_while(is_stored).count();
        if stored > 0 {
            return Ok(Some(stored));
        }
        if page.entries.len() >= PAGE_LEN {
            if !self.close(&page, open.version).await? {
                return Ok(None);
            }
            page.earlier.push(page.id);
            page = Page::after(page.earlier);
        }
        let count = entries.len().min(PAGE_LEN - page.entries.len());
        page.entries.extend_from_slice(&entries[..count]);
        if self
            .store
            .put(OPEN_KEY, &page, open.version)
            .await?
            .is_none()
        {
            return Ok(None);
        }
        if open.is_damaged {
            tracing::warn!("the audit trail's newest page was damaged, and has been replaced");
        }
        let mut cache = self.cache.lock();
        cache.open = Some(page);
        cache.forget_overwritten();
        Ok(Some(count))
    }

    /// Copies the full open page, which was read at `version`, to its slot. Returns false if another
    /// replica wrote first.
    async fn close(&self, page: &Page, version: Version) -> Result<bool, StoreError> {
        let slot = page.id.slot();
        let slot_version = match self.store.get::<Page>(&slot).await {
            Ok(found) => found.map_or(Version::ABSENT, |(_, version)| version),
            Err(error @ StoreError::Unavailable(_)) => return Err(error),
            Err(_) => self.listed_version(&slot).await?,
        };
        // If this replica has stalled, the ring may have come round, and the slot holds a newer page.
        let open = self.store.get::<Page>(OPEN_KEY).await?;
        if open.is_none_or(|(_, now)| now != version) {
            return Ok(false);
        }
        let stored = self.store.put(&slot, page, slot_version).await?;
        let entries = Some(page.entries.clone());
        self.cache.lock().closed.insert(page.id, entries);
        Ok(stored.is_some())
    }

    /// Reads the open page. If it is missing or damaged, a new page follows the closed ones.
    async fn open_page(&self) -> Result<OpenPage, StoreError> {
        let mut found = self.store.get::<Page>(OPEN_KEY).await;
        let mut version = Version::ABSENT;
        if matches!(found, Err(StoreError::Damaged(_))) {
            // The page is read again, since the version may be that of another replica's repair.
            version = self.listed_version(OPEN_KEY).await?;
            found = self.store.get(OPEN_KEY).await;
        }
        let is_damaged = matches!(found, Err(StoreError::Damaged(_)));
        let (page, version) = match found {
            Ok(Some(found)) => found,
            Ok(None) | Err(StoreError::Damaged(_)) => {
                (Page::after(self.find_closed().await?), version)
            }
            Err(error) => return Err(error),
        };
        Ok(OpenPage {
            page,
            version,
            is_damaged,
        })
    }

    /// Lists the closed pages by reading every slot, oldest first.
    async fn find_closed(&self) -> Result<Vec<PageId>, StoreError> {
        let mut ids = Vec::new();
        for key in self.store.list(FOLDER).await?.into_keys() {
            let page = self.read_slot(&key).await?;
            ids.extend(page.map(|page| page.id).filter(|id| id.slot() == key));
        }
        ids.sort();
        Ok(ids)
    }

    async fn read_closed(&self, id: PageId) -> Result<(), StoreError> {
        let entries = match self.read_slot(&id.slot()).await? {
            Some(page) if page.id == id => Some(page.entries),
            // The ring has come round since the open page was read.
            Some(page) if page.id > id => Some(Vec::new()),
            _ => None,
        };
        self.cache.lock().closed.insert(id, entries);
        Ok(())
    }

    /// Returns `None` if the slot is empty or damaged.
    async fn read_slot(&self, key: &str) -> Result<Option<Page>, StoreError> {
        match self.store.get(key).await {
            Ok(found) => Ok(found.map(|(page, _)| page)),
            Err(StoreError::Damaged(_) | StoreError::OtherFormat(..)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The version of a record that cannot be read, which only a listing gives.
    async fn listed_version(&self, key: &str) -> Result<Version, StoreError> {
        let listed = self.store.list(FOLDER).await?.remove(key);
        Ok(listed.unwrap_or(Version::ABSENT))
    }
}

impl Cache {
    fn contents(&self, open: &Page) -> Contents {
        let closed = open.earlier.iter().filter_map(|id| self.closed.get(id));
        let entries = closed.clone().flatten().flatten().chain(&open.entries);
        Contents {
            entries: entries.cloned().collect(),
            lost_pages: closed.filter(|page| page.is_none()).count(),
        }
    }

    /// Drops the pages that have left the ring. The open page's own copy stays, since it is being
    /// closed.
    fn forget_overwritten(&mut self) {
        if let Some(open) = &self.open {
            self.closed
                .retain(|id, _| *id == open.id || open.earlier.contains(id));
        }
    }
}
