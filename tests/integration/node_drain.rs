//! Tests `tagway drain --node` and `tagway undrain --node`.

use serde_json::{Value, json};

use crate::support::{
    Backend, Consul, Job, Load, Nomad, Outcome, Provider, Request, Tagway, client,
};

const TOKEN: &str = "[[token]]\nname = 'ci'\nsecret = 'hush'\ncan = 'write'\nservices = ['shop']";

async fn place(consul: &Consul, node: &str, service: &str, app: &Backend) {
    let instance = json!({
        "ID": service, "Service": service, "Port": app.address().port(),
        "Tags": [format!("tagway.route=/{service}")],
    });
    let entry = json!({"Node": node, "Address": "127.0.0.1", "Service": instance});
    consul.put("/v1/catalog/register", &entry).await;
}

async fn run(tagway: &Tagway, line: &str) -> Outcome {
    tagway.command(&Vec::from_iter(line.split(' '))).await
}

#[tokio::test]
async fn a_node_is_drained_whole_or_not_at_all() {
    let consul = Consul::start().await;
    let [a, b] = ["a", "b"].map(Backend::start);
    place(&consul, "worker-a", "blog", &a).await;
    place(&consul, "worker-b", "blog", &b).await;
    place(&consul, "worker-a", "shop", &a).await;
    let tagway = Tagway::run().consul(&consul).start().await;
    let lists = async || {
        [
            consul.kv_get("tagway/blog/drain").await,
            consul.kv_get("tagway/shop/drain").await,
        ]
    };

    let unknown = run(&tagway, "drain --node wroker-a").await;
    unknown.assert_failure(&["did you mean `worker-a`"]);
    let refused = run(&tagway, "drain --node worker-a").await;
    refused.assert_failure(&["nothing was drained", "last instance of shop"]);
    assert_eq!(lists().await, [None, None]);

    place(&consul, "worker-b", "shop", &b).await;
    tagway.wait_for_instances("shop", 2).await;
    let drained = run(&tagway, "drain --node Worker-A --wait --json").await;
    let drained: Value = serde_json::from_str(&drained.success()).unwrap();
    assert_eq!(drained["instances"].as_array().unwrap().len(), 2);
    for path in ["/blog", "/shop"] {
        assert_eq!(Load::sample(tagway.get(path), 20).await.backends(), ["b"]);
    }
    run(&tagway, "drain --node worker-b --force")
        .await
        .success();
    assert_eq!(tagway.answerer("/shop").await, "503");
    run(&tagway, "undrain --node worker-b").await.success();
    assert_eq!(tagway.answerer("/shop").await, "b");

    // The shop loses all its instances, and the blog only the drained one.
    for gone in [
        json!({"Node": "worker-a"}),
        json!({"Node": "worker-b", "ServiceID": "shop"}),
    ] {
        consul.put("/v1/catalog/deregister", &gone).await;
    }
    tagway.wait_for_instances("blog", 1).await;
    // A new replica has never routed to the shop, and knows only its policy.
    let tagway = Tagway::run().consul(&consul).start().await;
    run(&tagway, "undrain --node worker-a").await.success();
    assert_eq!(lists().await, [None, None]);

    place(&consul, "worker-b", "shop", &b).await;
    let guarded = Tagway::run().consul(&consul).config(TOKEN);
    let guarded = guarded.env("TAGWAY_ADMIN_TOKEN", "root").start().await;
    let as_shop = async |query: &str| {
        let address = guarded.admin_address();
        let url = format!("http://{address}/v1/nodes/worker-b/drain?force=true{query}");
        client().put(url).bearer_auth("hush").reply().await.status
    };
    assert_eq!(as_shop("").await, 403);
    assert_eq!(as_shop("&service=blog").await, 403);
    assert_eq!(lists().await, [None, None]);
    assert_eq!(as_shop("&service=shop").await, 200);
    assert_eq!(lists().await, [None, Some("shop@worker-b".into())]);
}

#[tokio::test]
async fn a_nomad_node_is_found_by_name_or_id_even_after_it_has_been_emptied() {
    let nomad = Nomad::start().await;
    let job = Job::new("shop").provider(Provider::Nomad).count(1);
    let job = job.tags(&["tagway.route=/"]);
    nomad.deploy(&job).await;
    let tagway = Tagway::run().nomad(&nomad).start().await;
    tagway.wait_for_instances("shop", 1).await;
    let nodes = nomad.get("/v1/nodes").await;
    let [id, name] = ["ID", "Name"].map(|key| nodes[0][key].as_str().unwrap());
    let drained = async || tagway.read("/v1/services/shop").await["policy"]["drained"].take();
    for node in [id, &id[..8], name] {
        run(&tagway, &format!("drain --node {node} --force --wait"))
            .await
            .success();
        assert_eq!(tagway.answerer("/").await, "503");
        assert!(drained().await.is_array());
        run(&tagway, &format!("undrain --node {node}"))
            .await
            .success();
        assert_eq!(drained().await, Value::Null);
    }

    run(&tagway, &format!("drain --node {name} --force"))
        .await
        .success();
    nomad.stop_job(&job).await;
    tagway.wait_for_instances("shop", 0).await;
    run(&tagway, &format!("undrain --node {name}"))
        .await
        .success();
    nomad.deploy(&job).await;
    tagway.wait_for_instances("shop", 1).await;
    assert_eq!(drained().await, Value::Null);
}
