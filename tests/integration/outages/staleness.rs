//! Tests that while Consul cannot be read, the routes stay and their age shows, and that tagway
//! catches up afterwards.

use std::process::Command;
use std::time::Instant;

use reqwest::Method;

use super::front::{Fault, Front};
use super::*;
use crate::consul_access::wait_for_status;

/// Checks that an outage since `began` shows with `cause`, and that its age covers all of it.
async fn wait_until_stale(tagway: &Tagway, began: Instant, cause: &str) {
    wait_for_status(tagway, cause).await;
    let at_least = began.elapsed().as_secs_f64() - 1.0;
    let status = consul_status(tagway).await;
    assert!(
        status["stale_seconds"].as_f64().unwrap() > at_least,
        "{status}"
    );
    let metrics = tagway.admin(Method::GET, "/metrics").reply().await.body;
    let gauge = r#"tagway_source_stale_seconds{source="consul"} "#;
    let age = metrics.lines().find_map(|line| line.strip_prefix(gauge));
    assert!(age.unwrap().parse::<f64>().unwrap() > at_least.max(0.0));
}

/// Replaces `shop-a` with `shop-b`.
async fn replace(consul: &Consul, b: &App) {
    consul.register(&routed("shop", b)).await;
    consul.deregister("shop-a").await;
}

/// Consul has kept its state, so what was deregistered is not held.
async fn catches_up(tagway: &Tagway, load: Load) {
    wait_for_ids(tagway, "shop", &["shop-b"]).await;
    wait_until_current(tagway).await;
    load.reaches("b").await;
    load.finish().await.assert_no_failures();
}

#[tokio::test]
async fn consul_hangs() {
    let ((mut consul, _a, tagway), b) = (shop().await, app("b").await);
    let load = Load::mixed(tagway.get("shop.test"));
    consul.signal(Signal::SIGSTOP);
    wait_until_stale(&tagway, Instant::now(), "does not answer").await;
    consul.signal(Signal::SIGCONT);
    replace(&consul, &b).await;
    catches_up(&tagway, load).await;
}

#[tokio::test]
async fn consul_limits_the_rate_or_its_connections_go_silent() {
    for (fault, cause) in [
        (Fault::RateLimit, "429"),
        (Fault::BlackHole, "does not answer"),
    ] {
        let ((consul, _a), b) = (
            consul_with_shop(ConsulOptions::default()).await,
            app("b").await,
        );
        let front = Front::of(&consul);
        let tagway = front.launch().start().await;
        tagway.wait_for_answerer("shop.test", "a").await;
        let load = Load::mixed(tagway.get("shop.test"));
        front.set(fault);
        wait_until_stale(&tagway, Instant::now(), cause).await;
        replace(&consul, &b).await;
        front.set(Fault::None);
        catches_up(&tagway, load).await;
        assert!(
            !tagway.process.log().contains("timed out"),
            "a watch slept on"
        );
    }
}

#[tokio::test]
async fn consul_has_no_leader() {
    let options = ConsulOptions {
        hcl: r#"autopilot { server_stabilization_time = "1ms" }"#.to_owned(),
        ..ConsulOptions::default()
    };
    let ((consul, _a), b) = (consul_with_shop(options).await, app("b").await);
    let (folder, ports) = (
        tempfile::tempdir().unwrap(),
        [(); 2].map(|()| Port::reserve()),
    );
    let first = &consul.get("/v1/agent/self").await["Member"]["Port"];
    let [server, serf_lan] = ports.each_ref().map(Port::number);
    let mut config: Value = serde_json::from_slice(
        &std::fs::read(consul.ca_file().with_file_name("agent.json")).unwrap(),
    )
    .unwrap();
    config["node_name"] = "second".into();
    config["ports"]["http"] = (-1).into();
    config["ports"]["server"] = server.into();
    config["ports"]["serf_lan"] = serf_lan.into();
    std::fs::write(folder.path().join("agent.json"), config.to_string()).unwrap();
    let mut command = Command::new(tool("consul"));
    command.env_clear().current_dir(&folder);
    command.args([
        "agent",
        "-server",
        "-data-dir=data",
        "-config-file=agent.json",
    ]);
    command.arg(format!("-retry-join=127.0.0.1:{first}"));
    let mut second = Process::spawn(command);
    let voters = async || {
        let raft = consul.get("/v1/operator/raft/configuration").await;
        raft.to_string().matches(r#""Voter":true"#).count()
    };
    eventually_eq("the number of voters", voters, 2).await;

    let tagway = Tagway::run().consul(&consul).start().await;
    let load = Load::mixed(tagway.get("shop.test"));
    second.signal(Signal::SIGSTOP);
    let leader = async || consul.get("/v1/status/leader").await;
    eventually_eq("the leader", leader, "").await;
    wait_until_stale(&tagway, Instant::now(), "No cluster leader").await;

    // A new replica has no saved catalog, so it makes do with the remaining server's view.
    let newcomer = Tagway::run().consul(&consul).start().await;
    assert_eq!(newcomer.answerer("shop.test").await, "a");
    newcomer
        .wait_for_problem(&["source-lagging", "no leader"])
        .await;
    wait_for_status(&newcomer, "may be old").await;

    second.signal(Signal::SIGCONT);
    wait_until_current(&newcomer).await;
    wait_until_current(&tagway).await;
    replace(&consul, &b).await;
    catches_up(&tagway, load).await;
}
