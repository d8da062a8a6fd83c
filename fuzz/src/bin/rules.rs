//! Fuzzes Traefik's rule parsers.
//!
//! Each input is tried as an HTTP rule, a TCP rule and a v1 rule.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let rule = String::from_utf8_lossy(input);
    for key in ["http.routers.r", "tcp.routers.r", "frontend"] {
        let tags = [
            "traefik.enable=true".into(),
            format!("traefik.{key}.rule={rule}"),
        ];
        tagway_fuzz::read("app", &tags, &Default::default());
    }
});
