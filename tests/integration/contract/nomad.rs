//! Tests that the simulation's model of Nomad responds as a real agent does.

use std::sync::Arc;

use reqwest::{Method, Response};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::models::api::uuid;
use super::models::nomad::{Allocation, Deployment, Nomad as Model, Registration, Rights};
use super::transcript::{SILENCE, Server, Transcript, project};
use crate::support::{Job, Nomad, NomadOptions, eventually, in_time};

const VARIABLE: &[&str] = &["/Namespace", "/Path", "/Items"];
const REGISTRATION: &[&str] = &[
    "/ServiceName",
    "/JobID",
    "/Namespace",
    "/Datacenter",
    "/Tags",
    "/Address",
];
const ALLOCATION: &[&str] = &[
    "/Namespace",
    "/JobID",
    "/ClientStatus",
    "/DesiredStatus",
    "/DeploymentStatus/Canary",
    "/TaskStates/app/State",
    "/TaskStates/app/Restarts",
];
const DEPLOYMENT: &[&str] = &[
    "/Namespace",
    "/Status",
    "/TaskGroups/web/Promoted",
    "/TaskGroups/web/DesiredCanaries",
    "/TaskGroups/web/HealthyAllocs",
];

fn model() -> (Arc<Model>, Transcript) {
    let model = Arc::new(Model::default());
    model.set_token("root", Some(Rights::ALL));
    let transcript = Transcript::new(Server::NomadModel(model.clone()), "root");
    (model, transcript)
}

async fn read_variables(nomad: &mut Transcript) {
    nomad.read("vars?prefix=p/", VARIABLE).await;
    let answer = nomad.get("var/p/a").await;
    let variable = project(&answer.json, VARIABLE);
    nomad.note("p/a", format_args!("{} {variable}", answer.status));
}

async fn use_variables(nomad: &mut Transcript) {
    let items = |value: &str| json!({"Items": {"key": value}});
    read_variables(nomad).await;
    let created = nomad.write("create", Method::PUT, "var/p/a?cas=0", items("1"));
    let index = created.await.json["ModifyIndex"].take();
    for (step, method, path) in [
        ("create again", Method::PUT, "var/p/a?cas=0".to_owned()),
        (
            "a stale delete",
            Method::DELETE,
            "var/p/a?cas=999".to_owned(),
        ),
        ("update", Method::PUT, format!("var/p/a?cas={index}")),
        (
            "a stale update",
            Method::PUT,
            format!("var/p/a?cas={index}"),
        ),
        ("the same again", Method::PUT, "var/p/a".to_owned()),
        ("another prefix", Method::PUT, "var/other".to_owned()),
        ("delete", Method::DELETE, "var/p/a".to_owned()),
        ("delete again", Method::DELETE, "var/p/a".to_owned()),
        (
            "delete what has gone",
            Method::DELETE,
            format!("var/p/a?cas={index}"),
        ),
        (
            "update what has gone",
            Method::PUT,
            format!("var/p/a?cas={index}"),
        ),
    ] {
        nomad.write(step, method, &path, items("2")).await;
        read_variables(nomad).await;
    }
    let change =
        async |nomad: &Transcript| drop(nomad.send(Method::PUT, "var/p/b", &items("3")).await);
    nomad.watch("a write", &["vars?prefix=p/"], change).await;

    let terms = json!({"Items": {"lock": "x"}, "Lock": {"TTL": "60s", "LockDelay": "10s"}});
    let acquire = "var/leader?lock-acquire";
    let held = nomad
        .write("lock", Method::PUT, acquire, terms.clone())
        .await;
    nomad
        .write("lock again", Method::PUT, acquire, terms.clone())
        .await;
    let (own, other) = (&held.json["Lock"]["ID"], &json!(uuid(1, 1)));
    for (verb, id) in [
        ("renew", own),
        ("renew", other),
        ("release", other),
        ("release", own),
        ("renew", own),
    ] {
        let path = format!("var/leader?lock-{verb}");
        nomad
            .write(verb, Method::PUT, &path, json!({"Lock": {"ID": id}}))
            .await;
    }
    nomad
        .write("lock after a release", Method::PUT, acquire, terms)
        .await;
}

#[tokio::test]
async fn variables_and_locks() {
    let (_model, mut modelled) = model();
    let nomad = Nomad::start().await;
    let mut real = Transcript::new(Server::Real(nomad.url()), "");
    // The keyring that encrypts Variables comes up after the server.
    eventually("Nomad to take a Variable", async || {
        let items = json!({"Items": {"key": "value"}});
        real.send(Method::PUT, "var/first", &items).await.status == 200
    })
    .await;
    tokio::join!(use_variables(&mut modelled), use_variables(&mut real));
    modelled.assert_matches(&real);
}

async fn open_stream(nomad: &Transcript, namespace: &str) -> Response {
    let path = format!("event/stream?topic=Service&topic=Allocation&namespace={namespace}");
    nomad.open(Method::GET, &path, &Value::Null).await.unwrap()
}

#[tokio::test]
async fn what_acls_hide_and_refuse() {
    let (model, mut modelled) = model();
    let options = NomadOptions {
        acl: true,
        ..NomadOptions::default()
    };
    let nomad = Nomad::start_with(options).await;
    let mut real = Transcript::new(Server::Real(nomad.url()), "");
    for name in ["other", "team"] {
        nomad.create_namespace(name).await;
    }
    eventually("Nomad to take a Variable", async || {
        let request = nomad.request(Method::PUT, "/v1/var/p/a");
        let sent = request.json(&json!({"Items": {"key": "1"}})).send().await;
        sent.unwrap().status() == 200
    })
    .await;
    model.write(|store| store.set_items("default", "p/a", [("key".into(), "1".into())].into()));
    let script = async |nomad: &mut Transcript| {
        read_variables(nomad).await;
        for path in [
            "namespaces",
            "services?namespace=*",
            "services?namespace=other",
            "allocations",
            "var/p/missing",
            "job/unknown/allocations",
            "job/unknown/allocations?namespace=other",
            "job/unknown/allocations?namespace=*",
            "service/unknown?namespace=*",
        ] {
            let answer = nomad.get(path).await;
            nomad.note(
                path,
                format_args!("{} {}", answer.status, project(&answer.json, &["/Name"])),
            );
        }
        nomad
            .write(
                "a write",
                Method::PUT,
                "var/p/a",
                json!({"Items": {"key": "2"}}),
            )
            .await;
        for namespace in ["*", "default", "other"] {
            let mut stream = open_stream(nomad, namespace).await;
            let chunk = timeout(SILENCE, stream.chunk()).await;
            let has_heartbeat = matches!(chunk, Ok(Ok(Some(chunk))) if chunk.starts_with(b"{}"));
            let outcome = format!("{}, heartbeat: {has_heartbeat}", stream.status());
            nomad.note(format_args!("the events of {namespace}"), outcome);
        }
    };
    for (namespaces, read_jobs, read_variables) in [
        (None, true, true),
        (Some(vec!["default", "team"]), true, true),
        (None, true, false),
        (None, false, true),
    ] {
        let jobs = if read_jobs {
            r#"capabilities = ["read-job"]"#
        } else {
            ""
        };
        let path = if read_variables { "p/*" } else { "elsewhere/*" };
        let variables = format!(r#"variables {{ path "{path}" {{ capabilities = ["read"] }} }}"#);
        let names = namespaces.clone().unwrap_or(vec!["*"]).into_iter();
        let rules = names.map(|name| format!("namespace \"{name}\" {{\n{jobs}\n{variables}\n}}\n"));
        real.token = nomad.token(&rules.collect::<String>()).await;
        let rights = Rights {
            namespaces,
            read_jobs,
            read_variables,
            write: false,
        };
        model.set_token("root", Some(rights));
        tokio::join!(script(&mut modelled), script(&mut real));
    }
    for nomad in [&mut modelled, &mut real] {
        nomad.token = uuid(2, 2);
    }
    tokio::join!(script(&mut modelled), script(&mut real));
    modelled.assert_matches(&real);
}

/// Does to the model what Nomad's scheduler and client do with a new version of the job `shop`.
fn place(model: &Model, version: u64, is_canary: bool) -> String {
    let (id, deployment) = (uuid(1, version), uuid(2, version));
    model.write(|store| {
        store.put_allocation(Allocation {
            id: id.clone(),
            namespace: "default".into(),
            node: "node".into(),
            service: "shop".into(),
            deployment: Some(deployment.clone()),
            is_canary,
            client_status: "running",
            desired_status: "run",
            check_status: "success",
        });
        store.register(Registration {
            id: format!("_nomad-task-{id}-group-web-shop-http"),
            namespace: "default".into(),
            service: "shop".into(),
            allocation: id.clone(),
            node: "node".into(),
            tags: vec!["blue".into()],
            address: "127.0.0.1".into(),
            port: 80,
        });
        store.put_deployment(Deployment {
            id: deployment.clone(),
            namespace: "default".into(),
            status: "running",
            is_promoted: false,
            canaries: vec![id],
        });
    });
    deployment
}

fn stop(model: &Model, version: u64) {
    let id = uuid(1, version);
    model.write(|store| {
        store.deregister(&format!("_nomad-task-{id}-group-web-shop-http"));
        store.put_allocation(Allocation {
            desired_status: "stop",
            ..store.allocation(&id).unwrap().clone()
        });
    });
}

/// Reads on until an event of the allocation has `value` at the pointer `field`, and returns it.
async fn await_event(stream: &mut Response, allocation: &str, field: &str, value: Value) -> Value {
    let mut pending = Vec::new();
    loop {
        pending.extend(in_time("an event", stream.chunk()).await.unwrap().unwrap());
        while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
            let line = Vec::from_iter(pending.drain(..=end));
            let batch: Value = serde_json::from_slice(&line).unwrap();
            for event in batch["Events"].as_array().into_iter().flatten() {
                let payload = &event["Payload"];
                let ids = [&payload["Service"]["AllocID"], &payload["Allocation"]["ID"]];
                if ids.contains(&&json!(allocation)) && event.pointer(field) == Some(&value) {
                    assert!(batch["Index"].as_u64() > Some(0));
                    return event.clone();
                }
            }
        }
    }
}

/// Records all that tagway reads of a deployment with a healthy canary. Returns the canary's id.
async fn read_deployment(nomad: &mut Transcript, id: &str) -> String {
    let deployment = nomad.get(&format!("deployment/{id}")).await.json;
    nomad.note("the deployment", project(&deployment, DEPLOYMENT));
    let canary = deployment["TaskGroups"]["web"]["PlacedCanaries"][0]
        .as_str()
        .unwrap();
    let allocation = nomad
        .get(&format!("allocation/{canary}?namespace=*"))
        .await
        .json;
    nomad.note("the canary", project(&allocation, ALLOCATION));
    nomad.note("its deployment", allocation["DeploymentID"] == id);
    let job = [
        "/TaskGroup",
        "/Job/TaskGroups/0/Name",
        "/Job/TaskGroups/0/Tasks/0/Name",
    ];
    nomad.note("its job", project(&allocation, &job));
    let checks = nomad
        .get(&format!("client/allocation/{canary}/checks"))
        .await
        .json;
    let checks = Value::from_iter(checks.as_object().unwrap().values().cloned());
    nomad.note("its checks", project(&checks, &["/Service", "/Status"]));
    nomad.note("their time", checks[0]["Timestamp"].as_u64() > Some(0));
    // A new stream replays the latest events.
    let mut stream = open_stream(nomad, "default").await;
    let event = await_event(&mut stream, canary, "/Type", json!("ServiceRegistration")).await;
    nomad.note(
        "its registration",
        project(&event["Payload"]["Service"], REGISTRATION),
    );
    canary.to_owned()
}

async fn read_lists(nomad: &mut Transcript) {
    nomad
        .read("services?namespace=*", &["/Namespace", "/Services"])
        .await;
    nomad.read("service/shop", REGISTRATION).await;
    nomad.read("service/unknown", REGISTRATION).await;
    nomad.read("job/unknown/allocations", ALLOCATION).await;
    let mut allocations = nomad.get("allocations?namespace=*").await.json;
    let listed = allocations.as_array_mut().unwrap();
    listed.retain(|allocation| allocation["DesiredStatus"] == "run");
    nomad.note("the allocations", project(&allocations, ALLOCATION));
}

async fn order(nomad: &mut Transcript, verb: &str, id: &str) {
    let (path, body) = (
        format!("deployment/{verb}/{id}"),
        json!({"DeploymentID": id, "All": true}),
    );
    nomad.write(verb, Method::PUT, &path, body).await;
}

#[tokio::test]
async fn a_canary_that_fails_and_one_that_is_promoted() {
    let (model, mut modelled) = model();
    let nomad = Nomad::start().await;
    let mut real = Transcript::new(Server::Real(nomad.url()), "");
    let job = Job::new("shop").tags(&["blue"]).canaries(1);
    nomad.deploy(&job).await;
    place(&model, 1, false);
    for (version, verb) in [(2, "fail"), (3, "promote")] {
        let real_id = nomad
            .run(&job.clone().version(&format!("v{version}")))
            .await;
        nomad.wait_for_canaries(&real_id).await;
        let model_id = place(&model, version, true);
        for (nomad, id, model) in [
            (&mut modelled, model_id, Some(&model)),
            (&mut real, real_id, None),
        ] {
            read_lists(nomad).await;
            let canary = read_deployment(nomad, &id).await;
            let mut stream = open_stream(nomad, "default").await;
            order(nomad, verb, &id).await;
            if verb == "promote" {
                let field = "/Payload/Allocation/DeploymentStatus/Canary";
                await_event(&mut stream, &canary, field, json!(false)).await;
                let deployment = nomad.get(&format!("deployment/{id}")).await.json;
                nomad.note("promoted", &deployment["TaskGroups"]["web"]["Promoted"]);
                continue;
            }
            model.inspect(|model| stop(model, version));
            await_event(
                &mut stream,
                &canary,
                "/Type",
                json!("ServiceDeregistration"),
            )
            .await;
            let deployment = nomad.get(&format!("deployment/{id}")).await.json;
            nomad.note("failed", &deployment["Status"]);
            let allocation = nomad.get(&format!("allocation/{canary}")).await.json;
            let fields = ["/DesiredStatus", "/DeploymentStatus/Canary"];
            nomad.note("the failed canary", project(&allocation, &fields));
            order(nomad, "promote", &id).await;
            order(nomad, "fail", &id).await;
        }
    }
    for nomad in [&mut modelled, &mut real] {
        for kind in ["deployment", "allocation"] {
            let status = nomad.get(&format!("{kind}/{}", uuid(3, 3))).await.status;
            nomad.note(format_args!("an unknown {kind}"), status);
        }
    }
    modelled.assert_matches(&real);
}
