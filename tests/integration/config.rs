//! Tests the config file, flags and variables, and how tagway starts.

use std::fs;
use std::net::TcpListener;

use crate::support::{
    Backend, Load, Outcome, Port, Request, Signal, Tagway, eventually, run_tagway,
};

async fn check(config: &str) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("edge.toml");
    fs::write(&file, config).unwrap();
    run_tagway(&["check", file.to_str().unwrap()]).await
}

/// A config that sends every request to `backend`.
fn serving(backend: &Backend) -> String {
    let address = backend.address();
    format!(
        "[[route]]\nmatch = '/'\nservice = 'shop'\n\n\
         [[service]]\nname = 'shop'\naddress = '{address}'\n"
    )
}

#[tokio::test]
async fn check_accepts_a_good_file_and_points_at_the_fault_in_a_bad_one() {
    check("[[route]]\nmatch = '/'\nservice = 'shop'")
        .await
        .success();
    let outcome = check("timeout = '5s'\n\nlissten = ':80'").await;
    outcome.assert_failure(&["edge.toml:3:1", "did you mean `listen`"]);
}

#[tokio::test]
async fn check_reads_tags() {
    run_tagway(&["check", "--tag", "tagway.route=a.com/api strip=/api"])
        .await
        .success();
    let outcome = run_tagway(&["check", "--tag", "tagway.rout=a.com"]).await;
    outcome.assert_failure(&["did you mean `route`"]);
}

#[tokio::test]
async fn a_bad_or_missing_file_ends_start_up() {
    let outcome = Tagway::run().config("tiemout = '5s'").outcome().await;
    outcome.assert_failure(&["did you mean `timeout`"]);
    let outcome = Tagway::run()
        .args(&["--config", "absent.toml"])
        .outcome()
        .await;
    outcome.assert_failure(&["absent.toml"]);
}

#[tokio::test]
async fn a_port_in_use_ends_start_up() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for launch in [
        Tagway::run().listen(Some(&address)),
        Tagway::run().admin(&address),
    ] {
        launch.outcome().await.assert_failure(&[&address, "in use"]);
    }
}

#[tokio::test]
async fn a_changed_file_applies_and_a_bad_one_keeps_the_old_config() {
    let (old, new) = (Backend::start("old"), Backend::start("new"));
    let tagway = Tagway::run().config(&serving(&old)).start().await;
    let load = Load::start(tagway.get("/"));

    tagway.replace_config(&format!("tiemout = '1s'\n{}", serving(&new)));
    tagway
        .wait_for_problem(&["tagway.toml:1:1", "timeout"])
        .await;
    assert_eq!(tagway.answerer("/").await, "old");

    tagway.replace_config(&serving(&new));
    load.reaches("new").await;
    load.finish().await.assert_no_failures();
    eventually("the problem to go", async || {
        tagway.problems().await.is_empty()
    })
    .await;
}

#[tokio::test]
async fn sighup_reloads_a_change_that_no_watch_can_see() {
    let (old, new) = (Backend::start("old"), Backend::start("new"));
    let mut tagway = Tagway::run().config(&serving(&old)).start().await;
    // A write through a hard link in another folder raises no event in the config's own.
    let link = tagway.state_dir().join("link.toml");
    fs::hard_link(tagway.config_file(), &link).unwrap();
    fs::write(link, serving(&new)).unwrap();

    tagway.process.signal(Signal::SIGHUP);
    tagway.wait_for_answerer("/", "new").await;
}

#[tokio::test]
async fn a_route_can_weigh_several_services() {
    let config = "[[route]]\nmatch = '/'\nservices = { old = 80, new = 20 }";
    let tagway = Tagway::run().config(config).start().await;
    let backends = ["old", "new"].map(Backend::start);
    for backend in &backends {
        tagway.publish(backend.name(), backend, &[]).await;
    }
    Load::sample(tagway.get("/"), 1000)
        .await
        .assert_share("new", 20.0);
}

#[tokio::test]
async fn a_flag_beats_a_variable_which_beats_the_file() {
    let ports = [(); 3].map(|()| Port::reserve());
    let [file, variable, flag] = ports.each_ref().map(|port| port.address().to_string());
    let with_file = || {
        Tagway::run()
            .listen(None)
            .config(&format!("listen = '{file}'"))
    };
    let with_variable = || with_file().env("TAGWAY_LISTEN", &variable);
    for (launch, expected) in [
        (with_file(), &file),
        (with_variable(), &variable),
        (with_variable().listen(Some(&flag)), &flag),
    ] {
        assert_eq!(&launch.start().await.address().to_string(), expected);
    }
}

#[tokio::test]
async fn the_demo_does_what_its_tour_says() {
    let tagway = Tagway::demo().start().await;
    tagway.wait_for_log("Ctrl-C").await;
    tagway.wait_for_instances("shop", 6).await;
    let assert_greeter = async |path: &str, pool: &str| {
        let greeting = tagway.get(path).reply().await.body;
        assert!(greeting.contains(pool), "{path}: {greeting}");
    };
    for (path, pool) in [
        ("/", "blue"),
        ("/stage", "green"),
        ("/last", "yellow"),
        ("/canary", "canary"),
    ] {
        assert_greeter(path, pool).await;
    }
    assert!(tagway.problems().await.is_empty());

    for (command, live) in [("promote", "green"), ("rollback", "blue")] {
        assert!(tagway.process.log().contains(&format!("{command} shop")));
        tagway.command(&[command, "shop"]).await.success();
        assert_greeter("/", live).await;
    }
}
