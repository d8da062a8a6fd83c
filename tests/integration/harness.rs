//! Tests the helpers in `support`. A helper that missed failures would let other tests pass
//! wrongly.

use crate::support::{Backend, Consul, ConsulOptions, Load, Port, Service, client};

#[tokio::test]
async fn consul_restarts_on_the_same_ports_with_or_without_its_data() {
    for persistent in [false, true] {
        let options = ConsulOptions {
            persistent,
            ..ConsulOptions::default()
        };
        let mut consul = Consul::start_with(options).await;
        consul.kv_put("key", "value").await;
        consul.restart().await;
        assert_eq!(consul.kv_get("key").await.is_some(), persistent);
    }
}

#[tokio::test]
async fn consul_with_acls_and_tls_shows_services_only_to_a_token() {
    let options = ConsulOptions {
        acl: true,
        tls: true,
        ..ConsulOptions::default()
    };
    let consul = Consul::start_with(options).await;
    let backend = Backend::start("a");
    consul.register(&Service::on("shop", &backend)).await;
    let token = consul
        .token(r#"service_prefix "" { policy = "read" }"#)
        .await;

    let ca = reqwest::Certificate::from_pem(&std::fs::read(consul.ca_file()).unwrap()).unwrap();
    let client = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([ca])
        .build()
        .unwrap();
    for (token, visible) in [(token.as_str(), true), ("", false)] {
        let request = client.get(format!("{}/v1/catalog/services", consul.tls_url()));
        let response = request
            .header("x-consul-token", token)
            .send()
            .await
            .unwrap();
        assert_eq!(response.text().await.unwrap().contains("shop"), visible);
    }
}

#[tokio::test]
async fn a_load_counts_who_answered_and_what_failed() {
    let (backend, closed) = (Backend::start("a"), Port::reserve());
    let to = |address| client().get(format!("http://{address}/"));
    let served = Load::sample(to(backend.address()), 20).await;
    assert_eq!((served.count("a"), served.failures.len()), (20, 0));

    let load = Load::start(to(closed.address()));
    load.advance(5).await;
    assert!(load.finish().await.failures.len() >= 5);
}
