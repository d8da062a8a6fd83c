//! Tests of parsing the config file, and of its error messages.

use super::*;

fn parse(text: &str) -> Result<Config, ConfigError> {
    Config::parse("t.toml", text, &Overrides::default())
}

#[test]
fn errors_point_at_the_line_and_name_the_cause() {
    for (text, expected) in [
        (
            "\nlissten = ':80'",
            "t.toml:2:1: unknown key \"lissten\": did you mean `listen`?",
        ),
        ("Drain-Timeout = '1s'", "did you mean `drain_timeout`?"),
        ("\n\ntimeout = 5", "t.toml:3:11: write a duration in quotes"),
        ("listen = [':80', 'nowhere']", "not an address to listen on"),
        (
            "private_listeners = ['wbe']",
            "t.toml:1:22: unknown listener \"wbe\"",
        ),
        (
            "[[route]]\nmatch = '/'\nservce = 'a'",
            "t.toml:3:1: unknown key \"servce\"",
        ),
        (
            "[[route]]\nmatch = '/'\nservice = 'a'\nstirp = '/'",
            "t.toml:4:1: unknown route option",
        ),
        ("[[route]]\nmatch = '/'", "needs `service`"),
        (
            "[[service]]\nname = 'a'\nadress = 'a:1'",
            "did you mean `address`?",
        ),
        (
            "[[service]]\nname = 'a'\naddress = 'a:1'\ntags = ['tagway.weight=x']",
            "t.toml:4:9: tag",
        ),
        ("[[clash]]\nmatch = '/'", "either an `owner`"),
    ] {
        let error = parse(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn an_error_never_shows_the_token() {
    for text in [
        "admin_token = 987654",
        "admin_token = s987654",
        "admin_tokn = '987654'",
        "rollout_webhook = 'https://chat.test/987654",
        "rollout_webhok = 'https://chat.test/987654'",
        "[filter.h]\nrequest = { X-Api-Key = '987654 }",
    ] {
        let error = format!("{:#}", parse(text).unwrap_err());
        assert!(!error.contains("987654"), "{error}");
    }
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let clean = "listen = ':80'\n[[route]]\nmatch = 'a.com/x'\nservices = { a = 9, b = 1 }\n";
    let windows = format!("\u{feff}{}", clean.replace('\n', " \r\n"));
    assert_eq!(parse(&windows).unwrap(), parse(clean).unwrap());
}

#[test]
fn flags_beat_the_file() {
    let flags = Overrides {
        listen: vec![":1".parse().unwrap(), ":2".parse().unwrap()],
        color_routes: Some(false),
        ..Overrides::default()
    };
    let config = Config::parse("", "listen = ':3'\ncolor-routes = true", &flags).unwrap();
    assert_eq!(config.routing.default_listeners, ["web", "web2"]);
    assert!(!config.routing.color_routes);
}

#[test]
fn settings_that_would_misroute_or_fail_every_request_are_refused() {
    let overlap = "[[route]]\nmatch = '/a'\nservice = 'a'\n\
        [[route]]\nmatch = '/a'\nlistener = 'web'\nrespond = 403";
    for (text, cause) in [
        (overlap, "on the listener web"),
        ("timeout = '0s'", "above 0"),
    ] {
        let error = Config::parse("", text, &Overrides::default()).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn an_unknown_key_on_a_filter_without_options_says_that_it_takes_none() {
    let error = parse("[filter.zip]\ntype = 'content_type'\nmin_size = 1024").unwrap_err();
    let expected = "unknown key \"min_size\": this filter takes no options, so remove the key";
    assert!(error.to_string().ends_with(expected), "{error}");
}
