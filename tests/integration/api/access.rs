//! Tests who may reach the admin API, and that it shows no credentials.

use axum::Router;
use reqwest::Method;
use serde_json::json;

use crate::support::{Backend, Consul, Port, Reply, Request, Service, Tagway, client, run_tagway};

#[tokio::test]
async fn the_read_token_reads_and_cannot_write() {
    let launch = Tagway::run().env("TAGWAY_ADMIN_TOKEN", "writer");
    let tagway = launch
        .env("TAGWAY_ADMIN_READ_TOKEN", "reader")
        .start()
        .await;
    for (method, path, token, status) in [
        (Method::GET, "/v1/status", "reader", 200),
        (Method::GET, "/v1/status", "readerreader", 401),
        (Method::DELETE, "/v1/registry/a/b", "reader", 403),
        (Method::DELETE, "/v1/registry/a/b", "writer", 404),
        (Method::GET, "/openapi.json", "", 200),
    ] {
        let request = client().request(method, format!("http://{}{path}", tagway.admin_address()));
        assert_eq!(
            request.bearer_auth(token).reply().await.status,
            status,
            "{path} {token}"
        );
    }
}

#[tokio::test]
async fn an_instance_at_the_admin_port_is_listed_and_gets_no_traffic() {
    let args = ["--tags", "traefik", "--listen-tcp", "127.0.0.1:0"];
    let tagway = Tagway::run().args(&args).start().await;
    let (admin, backend) = (tagway.admin_address(), Backend::start("app"));
    let port = admin.port();
    let foreign = json!([
        "traefik.enable=true",
        "traefik.http.routers.foreign.rule=Host(`foreign.test`)",
        format!("traefik.http.services.foreign.loadbalancer.server.port={port}"),
    ]);
    for (name, address, tags) in [
        (
            "plain",
            admin.to_string(),
            json!(["tagway.route=plain.test"]),
        ),
        (
            "named",
            format!("localhost:{port}"),
            json!(["tagway.route=named.test"]),
        ),
        ("foreign", backend.address().to_string(), foreign),
        (
            "raw",
            admin.to_string(),
            json!(["tagway.route=listener=tcp proto=tcp"]),
        ),
    ] {
        let request = tagway.admin(Method::PUT, &format!("/v1/registry/{name}/1"));
        request
            .json(&json!({"address": address, "tags": tags}))
            .reply()
            .await
            .success();
        tagway
            .wait_for_problem(&["admin-port", &format!("\"{name}\"")])
            .await;
    }
    for host in ["plain", "named", "foreign"] {
        assert_eq!(
            tagway.answerer(&format!("{host}.test/healthz")).await,
            "503"
        );
    }
    let relayed = client().get(format!("http://{}/v1/status", tagway.listener("tcp")));
    assert!(Reply::to(relayed).await.is_err());

    // Only Linux has a second loopback address to stand for another host.
    if cfg!(target_os = "linux") {
        let other = Backend::on(([127, 0, 0, 2], port).into(), "other", Router::new());
        tagway
            .publish("other", &other, &["tagway.route=other.test"])
            .await;
        assert_eq!(tagway.answerer("other.test").await, "other");
    }
}

#[tokio::test]
async fn neither_a_saved_instance_nor_forward_auth_reaches_the_api() {
    let port = Port::reserve();
    let admin = port.address();
    let config = format!("[filter.sso]\ntype = 'forward_auth'\nurl = 'http://{admin}/v1/status'");
    let launch = Tagway::run().admin(&admin.to_string()).config(&config);
    let mut tagway = launch.env("TAGWAY_ADMIN_TOKEN", "writer").start().await;
    let backend = Backend::start("app");
    tagway
        .publish("app", &backend, &["tagway.route=app.test use=sso"])
        .await;
    let asked = tagway.get("app.test").bearer_auth("writer");
    assert_eq!(asked.reply().await.status, 403);

    tagway
        .register(&Service::at("admin", "1", admin).tags(&["tagway.route=/"]))
        .await;
    tagway.restart().await;
    assert_eq!(tagway.answerer("/healthz").await, "503");
}

#[tokio::test]
async fn credentials_in_tags_route_requests_but_are_shown_nowhere() {
    let backend = Backend::start("app");
    let tags = [
        "tagway.route=a.test if-header=X-Api-Key:hunter2",
        "tagway.route=b.test redirect=302,https://ann:hunter2@c.test/?token=hunter2",
        "tagway.route=c.test if-cookie=session:hunter2 stirp=/a",
        "urlprefix-d.test/ redirect=302,https://e.test/?signature=hunter2",
        "urlprefix-e.test/ redirect=999,ftp://ann:hunter2@e.test/",
        "traefik.enable=true",
        "traefik.http.routers.f.rule=Host(`f.test`) && Header(`X-Token`, `hunter2`)",
        "traefik.http.routers.g.rule=Host(`g.test`) && HeaderRegexp(`X-Token`, `hunter2(`)",
        "traefik.http.routers.h.rule=Host(`h.test`) && Query(`secret`, `hunter2`) && Nope()",
        "traefik.http.routers.i.rule=Host(`i.test`) && Header(`X-Token`, hunter2)",
        "traefik.http.middlewares.m.basicauth.users=ann:$6$hunter2hunter2hunter2",
    ];
    let consul = Consul::start().await;
    consul
        .register(&Service::on("app", &backend).tags(&tags).check("passing"))
        .await;
    let tagway = Tagway::run()
        .consul(&consul)
        .args(&["--tags", "fabio,traefik"])
        .start()
        .await;
    for (host, name) in [("a.test", "x-api-key"), ("f.test", "x-token")] {
        for (value, answerer) in [("hunter2", "app"), ("REDACTED", "404")] {
            assert_eq!(
                tagway
                    .get(host)
                    .header(name, value)
                    .reply()
                    .await
                    .answerer(),
                answerer
            );
        }
    }
    let redirect = tagway.get("b.test").reply().await;
    assert!(
        redirect
            .header("location")
            .unwrap()
            .contains("ann:hunter2@")
    );

    let migrate = run_tagway(&["migrate", "--consul", &consul.url()])
        .await
        .success();
    assert!(migrate.contains("if-header=x-token:FILL-IN"), "{migrate}");
    let routes = tagway.read("/v1/routes").await.to_string();
    let problems = tagway.read("/v1/problems").await.to_string();
    for shown in [migrate, routes, problems, tagway.process.log()] {
        assert!(
            shown.contains("REDACTED") && !shown.contains("hunter2"),
            "{shown}"
        );
    }
}
