//! Tests which pool and which service a request reaches, and how an operator changes that.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Backend, Consul, Load, Request, Service, Tagway, eventually_eq};

const ROUTE: &str = "tagway.route=/";
const COLORS: [&str; 3] = ["blue", "green", "yellow"];

/// Publishes one instance of `shop` in each color, named after it.
async fn colors(tagway: &Tagway, more_tags: &[&str]) -> [Backend; 3] {
    let backends = COLORS.map(Backend::start);
    for backend in &backends {
        let tags = [&[ROUTE, backend.name()], more_tags].concat();
        tagway.publish("shop", backend, &tags).await;
    }
    backends
}

async fn wait_for_shares(tagway: &Tagway, expected: Value) {
    eventually_eq("the shares", async || tagway.shares("shop").await, expected).await;
}

async fn split(tagway: &Tagway, blue: f64, green: f64) {
    let weights = [format!("blue={blue}"), format!("green={green}")];
    tagway
        .command(&["split", "shop", &weights[0], &weights[1]])
        .await
        .success();
    wait_for_shares(tagway, json!({"blue": blue, "green": green})).await;
}

#[tokio::test]
async fn with_no_policy_the_first_color_keeps_the_traffic_and_that_is_listed() {
    let tagway = Tagway::run().start().await;
    let _backends = colors(&tagway, &[]).await;
    Load::sample(tagway.get("/"), 40)
        .await
        .assert_share("blue", 100.0);
    tagway.wait_for_problem(&["no-live-color", "shop"]).await;

    tagway.deregister("shop", "blue").await;
    tagway.wait_for_answerer("/", "green").await;
}

#[tokio::test]
async fn a_split_holds_and_never_falls_over_to_a_color_without_weight() {
    let tagway = Tagway::run().start().await;
    let [_blue, _green, yellow] = &colors(&tagway, &[]).await;
    split(&tagway, 75.0, 25.0).await;
    Load::sample(tagway.get("/"), 1000)
        .await
        .assert_share("green", 25.0);

    tagway.deregister("shop", "blue").await;
    wait_for_shares(&tagway, json!({"green": 100.0})).await;
    tagway.deregister("shop", "green").await;
    tagway.wait_for_answerer("/", "503").await;
    assert_eq!(yellow.replies(), 0);
}

#[tokio::test]
async fn sticky_users_agree_across_replicas_and_never_move_back() {
    async fn green_users(tagway: &Tagway) -> Vec<u32> {
        let mut users = Vec::new();
        for user in 0..100 {
            let request = tagway
                .get("/")
                .header("cookie", format!("theme=dark; user={user}"));
            users.extend((request.reply().await.success().answerer() == "green").then_some(user));
        }
        users
    }
    let (one, other) = tokio::join!(Tagway::run().start(), Tagway::run().start());
    let sticky = ["tagway.sticky=cookie:user"];
    let _backends = (colors(&one, &sticky).await, colors(&other, &sticky).await);
    split(&one, 75.0, 25.0).await;
    split(&other, 75.0, 25.0).await;
    let early = green_users(&one).await;
    assert!((10..=40).contains(&early.len()), "{early:?}");
    assert_eq!(green_users(&other).await, early);

    split(&one, 25.0, 75.0).await;
    let later = green_users(&one).await;
    assert!(later.len() > early.len() && early.iter().all(|user| later.contains(user)));
}

#[tokio::test]
async fn the_pool_header_counts_only_from_trusted_networks() {
    for (config, expected) in [
        ("", "blue"),
        ("pool_header_from = ['10.0.0.0/8']", "blue"),
        ("pool_header_from = ['127.0.0.1']", "green"),
    ] {
        let tagway = Tagway::run().config(config).start().await;
        let _backends = colors(&tagway, &[]).await;
        let reply = tagway.get("/").header("tagway-pool", "green").reply().await;
        assert_eq!(reply.answerer(), expected, "{config}");
    }
}

#[tokio::test]
async fn commands_rotate_the_colors_and_the_result_survives_a_restart() {
    let mut tagway = Tagway::run().start().await;
    let roles = [
        "tagway.route=/last pool=last",
        "tagway.route=/stage pool=stage",
    ];
    let _backends = colors(&tagway, &roles).await;
    let serving = async |tagway: &Tagway| {
        let mut answerers = Vec::new();
        for path in ["/", "/last", "/stage"] {
            answerers.push(tagway.answerer(path).await);
        }
        answerers.join(" ")
    };
    for (command, live_last_stage) in [
        ("colors shop --live blue --last yellow", "blue yellow 503"),
        ("colors shop --stage green", "blue yellow green"),
        ("split shop yellow=1", "yellow yellow green"),
        ("split shop --clear", "blue yellow green"),
        ("split shop yellow=1", "yellow yellow green"),
        ("promote shop", "green blue yellow"),
        ("split shop yellow=1", "yellow blue yellow"),
        ("rollback shop", "blue green yellow"),
    ] {
        tagway
            .command(&command.split(' ').collect::<Vec<_>>())
            .await
            .success();
        eventually_eq(command, async || serving(&tagway).await, live_last_stage).await;
    }

    tagway
        .command(&["split", "shop", "gren=1"])
        .await
        .assert_failure(&["green"]);
    tagway.restart().await;
    assert_eq!(serving(&tagway).await, "blue green yellow");
}

#[tokio::test]
async fn policy_edited_by_hand_in_the_state_folder_applies() {
    let tagway = Tagway::run().start().await;
    let _backends = colors(&tagway, &[]).await;
    let edit = |keys: &str| {
        let text = format!("format = 1\r\n[services.Shop]\r\n{keys}");
        fs::write(tagway.state_dir().join("policy.toml"), text).unwrap();
    };
    edit("color-live-pool = ' Green '\r\nsplit = 'yellow=1'");
    tagway.wait_for_answerer("/", "yellow").await;

    edit("color-live-pool = 'bl");
    tagway.wait_for_problem(&["policy.toml", "line 3"]).await;
    assert_eq!(tagway.answerer("/").await, "yellow");

    edit("color-live-pool = 'green'");
    tagway.wait_for_answerer("/", "green").await;
}

#[tokio::test]
async fn a_command_on_one_replica_reaches_the_other_through_consul() {
    let consul = Consul::start().await;
    let backends = COLORS.map(Backend::start);
    for backend in &backends {
        consul
            .register(&Service::on("shop", backend).tags(&[ROUTE, backend.name()]))
            .await;
    }
    let replica = || Tagway::run().consul(&consul).start();
    let (one, other) = tokio::join!(replica(), replica());

    one.command(&["colors", "shop", "--live", "blue", "--stage", "green"])
        .await
        .success();
    other.command(&["promote", "shop"]).await.success();
    one.wait_for_answerer("/", "green").await;
    assert_eq!(
        consul.kv_get("tagway/shop/color-last-pool").await.unwrap(),
        "blue"
    );
}

#[tokio::test]
async fn replicas_give_a_clashing_route_to_the_service_registered_first() {
    let consul = Consul::start().await;
    let (first, second) = (Backend::start("first"), Backend::start("second"));
    // The early replica sees the services arrive, and the other finds them both already there.
    let early = Tagway::run().consul(&consul).start().await;
    consul
        .register(&Service::on("zebra", &first).tags(&[ROUTE]))
        .await;
    consul
        .register(&Service::on("ant", &second).tags(&[ROUTE]))
        .await;
    let late = Tagway::run().consul(&consul).start().await;
    for replica in [&early, &late] {
        replica
            .wait_for_problem(&["route-clash", "zebra", "ant"])
            .await;
        Load::sample(replica.get("/"), 20)
            .await
            .assert_share("first", 100.0);
    }

    consul.deregister("first").await;
    for replica in [&early, &late] {
        replica.wait_for_answerer("/", "second").await;
        assert!(replica.problems().await.is_empty());
    }
}

#[tokio::test]
async fn the_config_can_name_a_routes_owner_or_share_it() {
    let config = "[[clash]]\nmatch = '/owned'\nowner = 'second'\n\
                  [[clash]]\nmatch = '/shared'\nshare = true";
    let tagway = Tagway::run().config(config).start().await;
    let backends = ["first", "second"].map(Backend::start);
    for backend in &backends {
        let tags = ["tagway.route=/owned", "tagway.route=/shared"];
        tagway.publish(backend.name(), backend, &tags).await;
    }
    Load::sample(tagway.get("/owned"), 20)
        .await
        .assert_share("second", 100.0);
    Load::sample(tagway.get("/shared"), 200)
        .await
        .assert_share("second", 50.0);
    assert!(tagway.problems().await.is_empty());
}

#[tokio::test]
async fn a_bad_tag_is_listed_and_harms_nothing_else() {
    let (tagway, backend) = (Tagway::run().start().await, Backend::start("shop-1"));
    let tags = ["tagway.route=/good", "tagway.route=/bad stirp=/bad"];
    tagway.publish("shop", &backend, &tags).await;

    let problem = tagway
        .wait_for_problem(&["bad-tag", "did you mean `strip`"])
        .await;
    assert_eq!(
        [&problem["service"], &problem["instance"]],
        ["shop", "shop-1"]
    );
    assert_eq!(tagway.answerer("/good").await, "shop-1");
    assert_eq!(tagway.answerer("/bad").await, "404");
}

#[tokio::test]
async fn a_route_whose_guard_is_refused_stays_shut() {
    let tagway = Tagway::run().start().await;
    let (guarded, careless) = (Backend::start("guarded"), Backend::start("careless"));
    tagway
        .publish("shop", &careless, &[ROUTE, "tagway.route=/admin"])
        .await;
    tagway
        .publish("shop", &guarded, &["tagway.route=/admin alow=10.0.0.0/8"])
        .await;

    tagway
        .wait_for_problem(&["bad-tag", "guarded", "alow"])
        .await;
    assert_eq!(tagway.answerer("/admin/users").await, "503");
    assert_eq!(tagway.answerer("/").await, "careless");
}

#[tokio::test]
async fn a_second_rollback_to_the_same_color_does_not_undo_the_first() {
    let tagway = Tagway::run().start().await;
    let apps = ["blue", "green"].map(Backend::start);
    for app in &apps {
        tagway
            .publish("shop", app, &[app.name(), "tagway.route=/"])
            .await;
    }
    let colors = ["colors", "shop", "--live", "green", "--last", "blue"];
    tagway.command(&colors).await.success();
    let rollback = ["rollback", "shop", "--to", "blue"];
    tagway.command(&rollback).await.success();
    tagway.command(&rollback).await.success();
    let elsewhere = tagway.command(&["rollback", "shop", "--to", "yellow"]);
    elsewhere
        .await
        .assert_failure(&["would make green live, and not yellow"]);
    assert_eq!(tagway.answerer("/").await, "blue");
}
