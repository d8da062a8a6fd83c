//! Tests the layers of a config: Traefik's files, `conf.d`, the config file and the flags.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::Value;

use crate::support::*;

/// Writes a file and the folders above it, and returns its path.
fn write(folder: &Path, name: &str, text: &str) -> String {
    let path = folder.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, text).unwrap();
    path.to_str().unwrap().to_owned()
}

fn serving(name: &str, backend: &Backend) -> String {
    let address = backend.address();
    format!(
        "[[service]]\nname = '{name}'\naddress = '{address}'\ntags = ['tagway.route={name}.test']\n"
    )
}

/// Writes a static file whose file provider reads the folder `dynamic`.
fn static_file(folder: &Path) -> String {
    let dynamic = folder.join("dynamic");
    fs::create_dir_all(&dynamic).unwrap();
    let text = format!(
        "providers:\n  file:\n    directory: {}\n",
        dynamic.display()
    );
    write(folder, "traefik.yml", &text)
}

async fn wait_for_no_problem(tagway: &Tagway, word: &str) {
    let gone = async || {
        !Value::from(tagway.problems().await)
            .to_string()
            .contains(word)
    };
    eventually(&format!("no problem to mention {word}"), gone).await;
}

#[tokio::test]
async fn conf_d_is_merged_and_followed_and_a_bad_edit_changes_nothing() {
    let (a, b) = (Backend::start("a"), Backend::start("b"));
    let tagway = Tagway::run().config(&serving("a", &a)).start().await;
    let folder = tagway.config_file().with_file_name("conf.d");
    for ignored in ["b.toml~", ".b.toml", "#b.toml#", "b.toml.bak"] {
        write(&folder, ignored, "not toml");
    }
    write(&folder, "b.toml", &serving("b", &b));
    tagway.wait_for_answerer("b.test", "b").await;

    for (text, words) in [("\n\nlisen = 1", "b.toml:3"), ("", "b.toml is empty")] {
        write(&folder, "b.toml", text);
        tagway.wait_for_problem(&["bad-config", words]).await;
        assert_eq!(tagway.answerer("b.test").await, "b");
    }
    fs::remove_file(folder.join("b.toml")).unwrap();
    wait_for_no_problem(&tagway, "bad-config").await;
    tagway.wait_for_instances("b", 0).await;

    write(&folder, "b.toml", &serving("b", &b));
    tagway.wait_for_answerer("b.test", "b").await;
    tagway.replace_config("# nothing yet\n");
    tagway.wait_for_problem(&["tagway.toml is empty"]).await;
    assert_eq!(tagway.answerer("a.test").await, "a");
}

#[tokio::test]
async fn a_providers_folder_is_followed_and_its_keys_are_listed_with_their_lines() {
    let folder = tempfile::tempdir().unwrap();
    let (file, dynamic) = (static_file(folder.path()), folder.path().join("dynamic"));
    // The layout of a Kubernetes volume.
    write(&dynamic, "..v1/a.yml", "first: 1\n");
    symlink("..v1", dynamic.join("..data")).unwrap();
    symlink("..data/a.yml", dynamic.join("a.yml")).unwrap();
    let tagway = Tagway::run().args(&["--traefik-config", &file]);
    let tagway = tagway.start().await;
    let first = ["unsupported-key", "dynamic/a.yml:1: first"];
    tagway.wait_for_problem(&first).await;

    write(&dynamic, "..v2/a.yml", "\nsecond: 1\n");
    symlink("..v2", dynamic.join("..next")).unwrap();
    fs::rename(dynamic.join("..next"), dynamic.join("..data")).unwrap();
    tagway.wait_for_problem(&["a.yml:2: second"]).await;
    wait_for_no_problem(&tagway, "first").await;

    write(&dynamic, "new/b.TOML", "[broken");
    tagway.wait_for_problem(&["bad-config", "b.TOML:1"]).await;
    write(&dynamic, "new/b.TOML", "[third]\nlist = [1, 2]\n");
    tagway.wait_for_problem(&["b.TOML:2: third.list:"]).await;
    fs::remove_dir_all(dynamic.join("new")).unwrap();
    wait_for_no_problem(&tagway, "third").await;

    let args = ["migrate", "--json", "--traefik-config", &file];
    let report: Value = serde_json::from_str(&run_tagway(&args).await.success()).unwrap();
    let mut listed = report["files"].as_array().unwrap().iter();
    let second = listed.find(|finding| finding["key"] == "second").unwrap();
    assert_eq!(second["line"], 2);
    for command in ["check", "migrate"] {
        let output = run_tagway(&[command, "--traefik-config", &file]).await;
        assert!(output.success().contains("a.yml:2: second"));
    }
}

#[tokio::test]
async fn files_are_read_as_people_save_them_or_refused_with_the_cause() {
    let folder = tempfile::tempdir().unwrap();
    let file = static_file(folder.path());
    let check = async |text: &str| {
        write(folder.path(), "dynamic/a.yml", text);
        run_tagway(&["check", "--traefik-config", &file]).await
    };
    let saved = "\u{feff}x-base: &base\r\n  kept: 1\r\n  Own: 1\r\n# {{ if .A }}\r\n# {{ end }}\r\n\
        odd:\r\n  <<: *base\r\n  own: 2 # {{ .Name }}\r\n---\r\n";
    let output = check(saved).await.success();
    assert!(output.contains("a.yml:2: odd.kept"), "{output}");
    assert!(output.contains("a.yml:8: odd.own"), "{output}");
    assert!(!output.contains("Own") && !output.contains("x-base"));

    let doubling = |n| format!("k{n}: &k{n} [*k{0}, *k{0}]\n", n - 1);
    let aliases = format!("k0: &k0 x\n{}", String::from_iter((1..40).map(doubling)));
    let deep = format!("a: {}{}", "[".repeat(100), "]".repeat(100));
    for (text, words) in [
        ("a: 1\nb: '{{ env \"B\" }}'", ["a.yml:2", "Go template"]),
        (
            "# {{ if .A }}\na: 1\n# {{ end }}",
            ["a.yml:1", "Go template"],
        ),
        ("a: 1\na: 2", ["a.yml:2", "twice"]),
        ("a: &a [*a]", ["a.yml:1", "its own anchor"]),
        ("a: 'half", ["a.yml:1", "not valid YAML"]),
        (aliases.as_str(), ["aliases", "16 MiB"]),
        (deep.as_str(), ["a.yml:1", "64 levels"]),
    ] {
        check(text).await.assert_failure(&words);
    }
}

#[tokio::test]
async fn the_printed_config_has_every_layer_and_no_token() {
    let (folder, backend) = (tempfile::tempdir().unwrap(), Backend::start("a"));
    let traefik = static_file(folder.path());
    write(folder.path(), "dynamic/a.yml", "odd: 1\n");
    let lower = "drain-timeout = '1s'\n[limits]\nconnections = 500\nidle_timeout = '7s'\n\
        [filter.Cut]\ntype = 'rewrite'\nfrom = 'a'\nto = '/b'\n";
    write(folder.path(), "conf.d/1.toml", lower);
    write(folder.path(), "conf.d/2.toml", &serving("a", &backend));
    let upper = format!(
        "traefik_config = '{traefik}'\ndrain_timeout = '2s'\nadmin_token = 'hush'\n\
        [limits]\nconnections = 600\n[filter.cut]\ntype = 'headers'\nrequest = {{ X-A = 'b' }}\n"
    );
    let own = write(folder.path(), "tagway.toml", &upper);
    let flags = ["--config", &own, "--datacenter", "east"];
    let printed = run_tagway(&[&["migrate", "--print-config"], &flags[..]].concat()).await;
    let printed = printed.success();
    for expected in [
        "a.yml:1: odd",
        "TAGWAY_ADMIN_TOKEN",
        "datacenter = \"east\"",
        "drain_timeout = \"2s\"",
        "connections = 600",
        "idle_timeout = \"7s\"",
        "tags = [\"traefik\"]",
    ] {
        assert!(printed.contains(expected), "{expected}: {printed}");
    }
    for unexpected in ["hush", "rewrite", "traefik_config"] {
        assert!(!printed.contains(unexpected), "{unexpected}: {printed}");
    }
    drop(folder);
    let tagway = Tagway::run().config(&printed).start().await;
    assert_eq!(tagway.answerer("a.test").await, "a");
}

#[tokio::test]
async fn moving_printing_or_misplacing_traefiks_keys_loses_no_guard_and_shows_no_secret() {
    let folder = tempfile::tempdir().unwrap();
    let routes = "http:\n  middlewares:\n    office: {ipAllowList: {sourceRange: [10.0.0.0/8]}}\n    \
        bouncer: {plugin: {crowd: {key: hush-1}}}\n    \
        sso: {forwardAuth: {address: 'http://user:hush-2@127.0.0.1:1/'}}\n  \
        routers:\n    a: {rule: 'Host(`a.test`)', service: noop@internal, middlewares: [bouncer]}\n";
    let dynamic = write(folder.path(), "dynamic.yml", routes);
    let entry_points = "entryPoints:\n  \
        web: {address: ':80', http: {redirections: {entryPoint: {to: websecure}}}}\n  \
        outer: {address: ':81', http: {redirections: {entryPoint: {to: ':443'}}}}\n  \
        websecure: {address: ':443', http: {middlewares: [office@file]}}\n";
    let text = format!("{entry_points}providers: {{file: {{filename: '{dynamic}'}}}}\n");
    let traefik = write(folder.path(), "traefik.yml", &text);
    let print = async |listener: &str| {
        let files = ["migrate", "--print-config", "--traefik-config", &traefik];
        run_tagway(&[&files[..], &["--listen-tls", listener]].concat()).await
    };

    let printed = print("websecure=127.0.0.1:8443").await.success();
    // A redirect that names a port stays with that port.
    for port in ["port = 8443", "port = 443"] {
        assert_eq!(printed.matches(port).count(), 1, "{printed}");
    }
    assert!(!printed.contains("hush"), "{printed}");
    let saved = write(folder.path(), "printed/tagway.toml", &printed);
    let report = run_tagway(&["migrate", "--config", &saved]).await;
    let report = report.stdout + &report.stderr;
    assert!(report.contains("shut"), "{report}");

    let renamed = print("edge=127.0.0.1:8443").await;
    renamed.assert_failure(&["add websecure=ADDR"]);

    let misplaced = "tls:\n  option:\n    default: {clientAuth: {caFiles: [ca.pem]}}\n";
    write(folder.path(), "dynamic.yml", misplaced);
    let refused = print("websecure=127.0.0.1:8443").await;
    refused.assert_failure(&["dynamic.yml:3", "client certificates"]);

    let native = run_tagway(&["migrate", "--print-config"]).await.success();
    assert!(!native.contains("fabio"), "{native}");
}

#[tokio::test]
async fn check_takes_the_flags_and_variables_of_run() {
    let folder = tempfile::tempdir().unwrap();
    let file = write(folder.path(), "t.toml", "private_listeners = ['office']");
    let alone = run_tagway(&["check", &file]).await;
    alone.assert_failure(&["t.toml:1", "office"]);
    let with_flag = run_tagway(&["check", &file, "--listen", "office=:81"]).await;
    with_flag.success();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_tagway"));
    command.env_clear().arg("check").envs([
        ("TAGWAY_CONFIG", file.as_str()),
        ("TAGWAY_LISTEN_TCP", "office=:81"),
        // The client commands read this variable too, and allow a host name.
        ("TAGWAY_ADMIN", "http://edge.test:9900"),
    ]);
    assert!(Outcome::of(command).await.success().contains("t.toml: ok"));
}
