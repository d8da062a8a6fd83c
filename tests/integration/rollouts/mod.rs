//! Tests rollouts, in which tagway judges a canary, on real Nomad and Consul.

mod consul;
mod deploy;
mod nomad;

use std::time::Duration;

use reqwest::Method;
use serde_json::Value;
use tokio::time::sleep;

use crate::support::{Kind, Load, Request, Tagway, eventually_eq, eventually_some};

/// The waits in these tests are long, and a tight loop would starve the traffic that they wait for.
const POLL_PAUSE: Duration = Duration::from_millis(100);

/// The tag for short steps with these shares. Options may follow them.
fn plan(steps: &str) -> String {
    format!("tagway.rollout={steps} interval=1s min-requests=20")
}

fn route(service: &str) -> String {
    format!("tagway.route={service}.test")
}

/// Sends traffic over a single connection, which leaves the machine time for the tests alongside.
fn trickle(tagway: &Tagway, service: &str) -> Load {
    Load::of(tagway.get(&format!("{service}.test/")), &[Kind::Plain])
}

/// Returns the service's rollout, which has no fields if the service has had none.
async fn rollout(tagway: &Tagway, service: &str) -> Value {
    let path = format!("/v1/services/{service}/rollout");
    let reply = tagway.admin(Method::GET, &path).reply().await;
    match reply.status {
        404 => Value::Null,
        _ => reply.success().json(),
    }
}

/// Waits until the rollout has the fields of `wanted`, of which `reason` need only be a part.
async fn wait_for(tagway: &Tagway, service: &str, wanted: Value) -> Value {
    let mut view = Value::Null;
    let mismatch = async || {
        sleep(POLL_PAUSE).await;
        view = rollout(tagway, service).await;
        let matches = |(key, value): (&String, &Value)| match (&**key, view[key].as_str()) {
            ("reason", Some(reason)) => reason.contains(value.as_str().unwrap()),
            _ => view[key] == *value,
        };
        (!wanted.as_object().unwrap().iter().all(matches)).then(|| view.to_string())
    };
    let what = format!("what keeps {service} from {wanted}");
    eventually_eq(&what, mismatch, None).await;
    view
}

async fn wait_for_shares(tagway: &Tagway, service: &str, wanted: Value) {
    eventually_eq("the shares", async || tagway.shares(service).await, wanted).await;
}

/// The position of the one replica that leads.
async fn leader(replicas: &[Tagway]) -> usize {
    eventually_some("one replica to lead", async || {
        sleep(POLL_PAUSE).await;
        let mut leaders = Vec::new();
        for (position, replica) in replicas.iter().enumerate() {
            let leads = replica.series("tagway_rollout_leader").await == Some(1.0);
            leaders.extend(leads.then_some(position));
        }
        leaders.pop().filter(|_| leaders.is_empty())
    })
    .await
}
