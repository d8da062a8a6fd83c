//! Requests, as far as the control plane meets them: each is routed by the replica's real table.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tagway_engine::routing::{Dispatch, HashKey, Request, dispatch};
use tagway_engine::upstream::{Attempts, Picker};
use tagway_wire::Headers;
use tokio::time::sleep;

use super::fleet::Stage;
use super::replica::Replica;
use super::setup::BUSY_SERVICES;
use super::world::World;
use crate::clock;

const ROUND_PAUSE: Duration = Duration::from_millis(200);
const REQUESTS_PER_ROUND: usize = 2;
/// In one of this many rounds, one of the quiet services gets a request.
const ROUNDS_PER_QUIET_REQUEST: u8 = 5;

/// Runs among the replica's own tasks, for as long as it lives.
pub async fn run(world: Arc<World>, replica: Arc<Replica>) {
    let mut rng = Rng::new();
    let quiet_services = BUSY_SERVICES..world.setup.services.len();
    loop {
        replica.observer.lock().look(&world, &replica);
        let busy = (0..BUSY_SERVICES).cycle();
        let quiet = rng.choice(quiet_services.clone());
        let quiet = quiet.filter(|_| rng.u8(..ROUNDS_PER_QUIET_REQUEST) == 0);
        for service in busy.take(BUSY_SERVICES * REQUESTS_PER_ROUND).chain(quiet) {
            let host = &world.setup.services[service].host;
            let sent = send_request(&replica, host, rng.fork()).await;
            match &sent {
                Some(sent) => serve(&world, &replica, sent),
                None => world.count("requests with no route"),
            }
            if sent.is_none_or(|sent| sent.instance.is_err()) {
                let mut observer = replica.observer.lock();
                observer.check_lost_request(&world, &replica, service);
            }
        }
        sleep(ROUND_PAUSE).await;
    }
}

/// Routes one request as the engine's `Exchange::route` does: it marks the service as used, and
/// waits for a fresh list of instances if the one in the table may be out of date.
async fn send_request(replica: &Replica, host: &str, mut rng: Rng) -> Option<Dispatch> {
    let (headers, hash_key, arrival) = (Headers::default(), HashKey(rng.u64(..)), clock::now());
    let request = Request::sample(host, "/", &headers);
    loop {
        let routes = replica.admin.engine.routes.load();
        let picker = &mut Picker {
            attempts: &Attempts::default(),
            settings: &routes.settings.config.upstream,
            now: clock::now(),
            rng: rng.fork(),
        };
        let sent = dispatch(&routes.table, &request, None, hash_key, picker)?;
        drop(routes);
        if sent.target.observer.is_fresh(arrival, sent.source()) {
            return Some(sent);
        }
        sent.target
            .observer
            .wait_until_fresh(arrival, sent.source())
            .await;
    }
}

/// Has the request judged, and then tells the replica how the instance answered.
fn serve(world: &World, replica: &Replica, sent: &Dispatch) {
    let Ok(picked) = &sent.instance else {
        return world.count("requests with no instance");
    };
    world.count("requests routed");
    let key = &picked.endpoint.key;
    let instance = world.fleet.lock().instances[&key.id].clone();
    let mut observer = replica.observer.lock();
    observer.check_request(world, replica, &instance);
    let refuses = !matches!(instance.stage, Stage::Healthy | Stage::Leaving);
    if refuses {
        let control = &replica.admin.engine.control;
        control.connection_refused(&sent.target.service, key.address);
        sent.target.observer.expire();
    }
    if let Some(cohort) = &picked.cohort {
        let mut observation = cohort.observe();
        if refuses || instance.version.is_broken {
            observation.record_failure();
        }
    }
}
