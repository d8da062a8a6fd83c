//! Tests that the `errors` middleware responds as real Traefik's does, with both on one Consul.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::any;

use crate::support::{
    Backend, Consul, Port, Request, Service, Tagway, Traefik, client, eventually_eq,
};

/// The status, who answered, and what the page service was asked.
async fn observe(proxy: SocketAddr, host: &str, target: &str) -> String {
    let request = client().post(format!("http://{proxy}{target}"));
    let reply = request.header("host", host).reply().await;
    let mut seen = format!("{} {}", reply.status, reply.answerer());
    if reply.answerer() == "pages" {
        let echo = reply.json();
        seen += &format!(
            " {} {} {}",
            echo["method"], echo["headers"]["host"], echo["target"]
        );
    }
    seen
}

#[tokio::test]
async fn the_errors_middleware_answers_as_in_traefik() {
    let consul = Consul::start().await;
    let fail = async |Path(code): Path<u16>| StatusCode::from_u16(code).unwrap();
    let app = Backend::with_routes("app", Router::new().route("/{code}", any(fail)));
    let (pages, closed) = (Backend::start("pages"), Port::reserve());
    // The page service has another name and another port in Traefik than in Consul.
    let port = pages.address().port();
    let port = format!("traefik.http.services.oops.loadbalancer.server.port={port}");
    let services = [
        Service::at("static", "static", closed.address()).tags(&[&port]),
        Service::on("shop", &app).tags(&[
            "traefik.http.routers.shop.rule=Host(`shop.test`)",
            "traefik.http.routers.shop.middlewares=pages",
            "traefik.http.middlewares.pages.errors.status=404,418,500-503",
            "traefik.http.middlewares.pages.errors.service=oops",
            "traefik.http.middlewares.pages.errors.query=/{status}.html?was={originalStatus}&url={url}",
            "traefik.http.middlewares.pages.errors.statusRewrites.418=404",
            "traefik.http.middlewares.pages.errors.statusRewrites.502-503=500",
        ]),
        Service::at("down", "down", closed.address()).tags(&[
            "traefik.http.routers.down.rule=Host(`down.test`)",
            "traefik.http.routers.down.middlewares=pages",
        ]),
    ];
    for service in services {
        consul
            .register(&service.tags(&["traefik.enable=true"]))
            .await;
    }
    let traefik = Traefik::start(&consul, &[]).await;
    let tagway = Tagway::run().consul(&consul).args(&["--tags", "traefik"]);
    let tagway = tagway.start().await;
    let is_routed = async || observe(traefik.address(), "shop.test", "/200").await;
    eventually_eq("Traefik's route", is_routed, "200 app").await;

    for (host, target, start) in [
        ("shop.test", "/200", "200 app"),
        ("shop.test", "/403", "403 app"),
        ("shop.test", "/504", "504 app"),
        ("shop.test", "/404?a=b&c=%20d", "404 pages"),
        ("shop.test", "/418", "404 pages"),
        ("shop.test", "/501", "501 pages"),
        ("shop.test", "/503", "500 pages"),
        ("down.test", "/", "500 pages"),
    ] {
        let theirs = observe(traefik.address(), host, target).await;
        assert_eq!(observe(tagway.address(), host, target).await, theirs);
        assert!(theirs.starts_with(start), "{target}: {theirs}");
    }
}
