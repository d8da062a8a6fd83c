//! Tests the ways to declare a UDP route: native tags, the config file and Traefik's routers.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use tagway_config::{Action, Config, InstanceTags, Overrides};

use super::{Client, Echo, publish};
use crate::support::{Backend, Port, Service, Tagway, eventually_eq};

fn parse(route: &str) -> InstanceTags {
    let file = "listen_tcp = ':53'\nlisten_udp = ['dns=:53', 'logs=:514']\n[filter.zip]\ntype = 'compress'";
    let config = Config::parse("", file, &Overrides::default()).unwrap();
    assert_eq!(config.routing.default_listeners, ["web"]);
    InstanceTags::parse(&[format!("tagway.route={route}")], &config.routing.known)
}

#[test]
fn a_route_finds_the_listener_of_its_protocol_or_says_why_not() {
    for (route, listeners) in [
        (":53 proto=udp", "dns"),
        (":53 proto=tcp", "tcp"),
        ("listener=logs,DNS proto=Udp", "dns,logs"),
        ("a.com:514", ""),
    ] {
        let tags = parse(route);
        assert_eq!(tags.errors, [], "{route}");
        assert_eq!(tags.routes[0].listeners.join(","), listeners, "{route}");
    }
    for (route, cause) in [
        (":514", "needs proto=udp"),
        ("proto=udp", "needs a :PORT"),
        (":8080 proto=udp allow=::1", "--listen-udp :8080"),
        (":514 proto=tcp", "--listen-tcp :514"),
        ("listener=dns proto=tcp", "takes only proto=udp"),
        ("a.com listener=web,dns", "takes only proto=udp"),
        ("listener=tcp proto=udp", "takes no UDP"),
        (":53 listener=logs proto=udp", "is not on port 53"),
        ("a.com:53 proto=udp", "a host has no meaning"),
        (":53 proto=udp proxy-protocol=v2", "has no meaning"),
    ] {
        let tags = parse(route);
        assert_eq!(tags.routes, [], "{route}");
        assert!(tags.errors[0].to_string().contains(cause), "{tags:?}");
    }
    for route in [
        ":53 proto=udp use=zip",
        ":53 proto=udp connect=true",
        ":53 proto=udp allow=nonsense",
        "a.com:53 proto=udp allow=::1",
    ] {
        let shut = parse(route).routes.remove(0);
        assert!(shut.matcher.udp && shut.action == Action::Shut, "{route}");
        assert_eq!(shut.listeners, ["dns"]);
    }
}

#[tokio::test]
async fn tcp_and_udp_share_a_port_and_a_refusal_on_one_leaves_the_other() {
    let (port, own_port) = (Port::reserve(), Port::reserve());
    let (address, number) = (port.address(), port.number());
    let config = format!(
        "listen_tcp = '{address}'\nlisten_udp = '{address}'\n\
         [[route]]\nmatch = ':{number}'\nproto = 'udp'\nservice = 'datagrams'"
    );
    let tagway = Tagway::run().config(&config).start().await;
    let (echo, backend) = (
        Echo::start("echo", &own_port).await,
        Backend::start("stream"),
    );
    let route = format!("tagway.route=:{number} proto=tcp");
    publish(&tagway, Service::on("streams", &backend).tags(&[&route])).await;
    publish(&tagway, echo.of("datagrams", &["tagway.route=/"])).await;
    assert_eq!(tagway.problems().await.len(), 0);
    assert_eq!(tagway.answerer("/").await, "502");
    assert_eq!(Client::to(address).await.who().await, "echo");
    let by_tcp = crate::support::client().get(format!("http://{address}/"));
    assert!(by_tcp.send().await.unwrap().status().is_success());

    for (scheme, service) in [("udp", "datagrams"), ("tcp", "streams")] {
        let url = format!("{scheme}://:{number}");
        let text = tagway.command(&["explain", &url]).await.success();
        assert!(text.contains(&format!("goes to {service}/")), "{text}");
    }
    let routes = tagway.command(&["routes"]).await.success();
    assert!(routes.contains("* proto=udp"), "{routes}");
}

#[tokio::test]
async fn traefiks_routers_serve_from_tags_and_files() {
    let ports = [Port::reserve(), Port::reserve(), Port::reserve()];
    let one = Echo::start("one", &ports[0]).await;
    let two = Echo::start("two", &ports[1]).await;
    let tagged = Echo::start("tagged", &ports[2]).await;
    let folder = tempfile::tempdir().unwrap();
    let (file, dynamic) = (
        folder.path().join("traefik.yml"),
        folder.path().join("udp.yml"),
    );
    let text = format!(
        "entryPoints:
  files: {{ address: '127.0.0.1:0/udp' }}
  tags: {{ address: '127.0.0.1:0/udp', udp: {{ timeout: 10 }} }}
providers: {{ file: {{ filename: {dynamic:?} }} }}"
    );
    fs::write(&file, text).unwrap();
    let text = format!(
        "udp:
  routers:
    both: {{ entryPoints: [files], service: both }}
  services:
    both: {{ weighted: {{ services: [{{ name: one, weight: 3 }}, {{ name: two, weight: 1 }}] }} }}
    one: {{ loadBalancer: {{ servers: [{{ address: '{}' }}] }} }}
    two: {{ loadBalancer: {{ servers: [{{ address: '{}' }}] }} }}",
        one.address, two.address
    );
    fs::write(&dynamic, text).unwrap();
    let args = [
        "--traefik-config",
        file.to_str().unwrap(),
        "--tags",
        "traefik",
    ];
    let tagway = Tagway::run().args(&args).start().await;
    let mut names = BTreeSet::new();
    for _ in 0..100 {
        names.insert(Client::to(tagway.listener("files")).await.who().await);
    }
    assert_eq!(Vec::from_iter(names), ["one", "two"]);
    assert!(one.count("who") > two.count("who"));
    let open = async || tagway.series("tagway_udp_flows").await;
    eventually_eq("the flows to fall idle", open, Some(0.0)).await;

    let port = format!(
        "traefik.udp.services.app.loadbalancer.server.port={}",
        ports[2].number()
    );
    let tags = [
        "traefik.enable=true",
        "traefik.udp.routers.app.entrypoints=tags",
        &port,
    ];
    publish(
        &tagway,
        Service::at("app", tagged.name, one.address).tags(&tags),
    )
    .await;
    assert_eq!(
        Client::to(tagway.listener("tags")).await.who().await,
        "tagged"
    );
    assert_eq!(tagway.problems().await, Vec::<serde_json::Value>::new());

    let mut flags = Overrides::default();
    (flags.traefik_config, flags.tags) = (Some(file), vec!["traefik".into()]);
    let routing = Config::load(None, &flags).unwrap().routing;
    let tags = tags.map(String::from);
    let read = tagway_config::check_tags(&[("app", &tags[..])], &routing)
        .remove(0)
        .read;
    for (listener, seconds) in [("files", 3), ("tags", 10)] {
        let timeout = read.routes[0].flow_timeout(listener, &routing);
        assert_eq!(timeout, Duration::from_secs(seconds));
    }
}
