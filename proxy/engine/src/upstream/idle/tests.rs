//! Tests of the idle pool, on in-memory connections.

use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};

use super::*;
use crate::transport::{BufferedIo, Http1Upstream};

const LONG: Duration = Duration::from_secs(600);

struct Fixture {
    endpoint: Arc<Endpoint>,
    idle_endpoints: Arc<IdleEndpoints>,
}

impl Fixture {
    fn new() -> Self {
        Self {
            endpoint: Endpoint::sample(0),
            idle_endpoints: Arc::default(),
        }
    }

    /// Returns the instance's end.
    fn put(&self, idle_timeout: Duration, owner: Option<u64>) -> DuplexStream {
        let (ours, theirs) = duplex(10);
        let connection = Box::new(Http1Connection {
            transport: Http1Upstream::new(BufferedIo::new(Box::new(ours))),
            key: PoolKey::default(),
            owner,
        });
        self.endpoint.put_http1(
            connection,
            idle_timeout,
            Instant::now(),
            &self.idle_endpoints,
        );
        theirs
    }

    fn take(&self, owner: Option<u64>, later: Duration) -> Option<Box<Http1Connection>> {
        let now = Instant::now() + later;
        self.endpoint
            .idle
            .take_http1(&PoolKey::default(), owner, now)
    }
}

async fn is_closed(mut theirs: DuplexStream) -> bool {
    theirs.read_u8().await.is_err()
}

#[tokio::test]
async fn the_newest_sound_connection_is_taken() {
    let rig = Fixture::new();
    let [_old, new, mut talking] = [(); 3].map(|()| rig.put(LONG, None));
    talking.write_u8(0).await.unwrap();
    drop(rig.take(None, Duration::ZERO).unwrap());
    assert!(is_closed(new).await && is_closed(talking).await);
    assert!(rig.take(None, LONG).is_none());
    assert!(rig.take(None, Duration::ZERO).is_some());
}

#[tokio::test]
async fn a_connection_with_an_owner_goes_to_no_other_client() {
    let rig = Fixture::new();
    let _theirs = rig.put(LONG, Some(1));
    assert!(rig.take(None, Duration::ZERO).is_none());
    assert!(rig.take(Some(2), Duration::ZERO).is_none());
    let _newer = rig.put(LONG, None);
    assert_eq!(rig.take(Some(1), Duration::ZERO).unwrap().owner, Some(1));
}

#[tokio::test]
async fn a_connection_with_a_shorter_idle_timeout_is_closed_on_time() {
    let rig = Fixture::new();
    let _lasting = rig.put(LONG, None);
    tokio::task::yield_now().await;
    assert!(is_closed(rig.put(Duration::from_millis(1), None)).await);
    assert!(rig.take(None, Duration::ZERO).is_some());
}

#[tokio::test]
async fn an_instance_that_closes_early_shortens_the_idle_time() {
    let rig = Fixture::new();
    drop(rig.put(LONG, None));
    let state = || rig.endpoint.idle.state.lock();
    while state().idle_timeout(LONG, Instant::now()) == LONG {
        tokio::task::yield_now().await;
    }
    assert!(state().http1.is_empty());

    let _theirs = [rig.put(LONG, None), rig.put(LONG, Some(1))];
    assert!(rig.take(None, LONG / 2).is_none());
    assert!(
        rig.take(Some(1), LONG / 2).is_some(),
        "a login must outlast it"
    );
}

#[tokio::test]
async fn eviction_closes_the_oldest() {
    let rig = Fixture::new();
    let [old, _new] = [(); 2].map(|()| rig.put(LONG, None));
    tokio::task::yield_now().await;
    rig.idle_endpoints.evict_one();
    assert!(is_closed(old).await);
    assert!(rig.take(None, Duration::ZERO).is_some());
}

#[tokio::test]
async fn a_retired_endpoint_keeps_none() {
    let rig = Fixture::new();
    let before = rig.put(LONG, None);
    rig.endpoint.retire();
    assert!(is_closed(before).await && is_closed(rig.put(LONG, None)).await);
}
