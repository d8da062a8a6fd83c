//! Tests that tagway routes generated rules as real Traefik does, with both on one Consul.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use fastrand::Rng;

use super::generated::{self, Syntax};
use crate::support::{Backend, Consul, Reply, Service, Tagway, Traefik, eventually_eq};

const ROUNDS: u64 = 20;
const SERVICES: [&str; 4] = ["app1", "app2", "app3", "app4"];
const ROUTERS_PER_SERVICE: usize = 2;
const REQUESTS_PER_ROUND: usize = 60;

/// The prefix of Traefik's copy of the tags. Only that copy always says which rules are v2's.
const REFERENCE: &str = "reference";

async fn answerer(proxy: SocketAddr, head: &str) -> String {
    let request = format!("{head}Connection: close\r\n\r\n");
    Reply::to_raw(proxy, &request).await.answerer()
}

/// A router that outranks all others, and shows that a proxy has read this round's tags.
/// The router redirects, which no generated router does.
fn marker(service: &str, host: &str) -> Vec<String> {
    let router = format!("http.routers.{service}-marker");
    vec![
        "enable=true".into(),
        format!("{router}.rule=Host(`{host}`)"),
        format!("{router}.priority=100000"),
        format!("{router}.middlewares={service}"),
        format!("http.middlewares.{service}.redirectscheme.scheme=https"),
    ]
}

/// The tags of one service. Traefik leaves ties open, so no priority in `taken` is used again.
fn tags(rng: &mut Rng, service: &str, marked: &str, taken: &mut BTreeSet<i64>) -> Vec<String> {
    let mut shared = marker(service, marked);
    let mut tags = Vec::new();
    for index in 0..ROUTERS_PER_SERVICE {
        let router = format!("http.routers.{service}-{index}");
        let syntax = [Syntax::V2, Syntax::V3][rng.usize(..2)];
        let rule = generated::rule(rng, syntax, 2);
        shared.push(format!("{router}.rule={rule}"));
        if rng.u8(..4) == 0 || !taken.insert(rule.len() as i64) {
            let mut priorities = std::iter::repeat_with(|| rng.i64(-20..150));
            let free = priorities.find(|&priority| priority != 0 && taken.insert(priority));
            shared.push(format!("{router}.priority={}", free.unwrap()));
        }
        match syntax {
            Syntax::V2 if rng.u8(..4) == 0 => shared.push(format!("{router}.rulesyntax=v2")),
            Syntax::V2 => tags.push(format!("{REFERENCE}.{router}.rulesyntax=v2")),
            Syntax::V3 => {}
        }
    }
    for prefix in ["traefik", REFERENCE] {
        tags.extend(shared.iter().map(|tag| format!("{prefix}.{tag}")));
    }
    tags
}

#[tokio::test]
async fn generated_rules_choose_the_same_backend_as_in_traefik() {
    let consul = Consul::start().await;
    let prefix = [&*format!("--providers.consulcatalog.prefix={REFERENCE}")];
    let launch = Tagway::run().consul(&consul).args(&["--tags", "traefik"]);
    let (traefik, tagway) = tokio::join!(Traefik::start(&consul, &prefix), launch.start());
    let backends = SERVICES.map(Backend::start);

    let (mut routed, mut unrouted) = (0, 0);
    let mut disagreements = Vec::new();
    for seed in 0..ROUNDS {
        let mut rng = Rng::with_seed(seed);
        let marked = |backend: &Backend| format!("{}.round{seed}", backend.name());
        let (mut priorities, mut all_tags) = (BTreeSet::new(), Vec::new());
        for backend in &backends {
            let tags = tags(&mut rng, backend.name(), &marked(backend), &mut priorities);
            let borrowed: Vec<&str> = tags.iter().map(String::as_str).collect();
            let service = Service::on(backend.name(), backend).tags(&borrowed);
            consul.register(&service).await;
            all_tags.extend(tags.into_iter().filter(|tag| tag.starts_with(REFERENCE)));
        }
        for backend in &backends {
            for proxy in [traefik.address(), tagway.address()] {
                let probe = format!("GET / HTTP/1.1\r\nHost: {}\r\n", marked(backend));
                eventually_eq("the marker", async || answerer(proxy, &probe).await, "302").await;
            }
        }

        let all_tags = all_tags.join("\n");
        for _ in 0..REQUESTS_PER_ROUND {
            let head = generated::request(&mut rng, &all_tags);
            let (theirs, ours) = tokio::join!(
                answerer(traefik.address(), &head),
                answerer(tagway.address(), &head)
            );
            if theirs != ours {
                let choices = format!("Traefik chose {theirs} and tagway {ours}");
                disagreements.push(format!("seed {seed}: {choices} for\n{head}{all_tags}"));
                break;
            }
            routed += usize::from(theirs.starts_with("app"));
            unrouted += usize::from(theirs == "404");
        }
    }
    assert!(disagreements.is_empty(), "{}", disagreements.join("\n\n"));
    let enough = ROUNDS as usize * REQUESTS_PER_ROUND / 20;
    assert!(routed > enough && unrouted > enough, "{routed} {unrouted}");
}
