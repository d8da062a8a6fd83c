//! Translates `log`, `accessLog`, `tracing`, `metrics` and `ping`.

use super::keys::Keys;
use super::ports::{Kind, Port};
use crate::dialect::INTERNAL_ENTRY_POINT;

pub(super) fn translate(root: &mut Keys, ports: &mut Vec<Port>) -> Result<(), String> {
    root.within("log", log)?;
    root.within("accessLog", access_log)?;
    root.within("tracing", tracing)?;
    root.within("metrics", |metrics| {
        metrics.within("prometheus", |prometheus| {
            let effect = "/metrics has tagway's own metrics, whose names begin with tagway_";
            prometheus.difference(prometheus.line(), "", effect);
            prometheus.discard(&["buckets", "headerLabels", "addEntryPointsLabels"]);
            prometheus.discard(&["addRoutersLabels", "addServicesLabels"]);
            serve_page(prometheus, "metrics", ports)
        })?;
        metrics.differ(&["addInternals"], "the metrics cover every route");
        let pushed = ["datadog", "statsD", "influxDB", "influxDB2", "otlp"];
        metrics.refuse(
            &pushed,
            "no metrics are sent there: have it scrape /metrics",
        );
        Ok(())
    })?;
    root.within("ping", |ping| {
        ping.differ(
            &["terminatingStatusCode"],
            "/ping responds 503 during a shutdown",
        );
        serve_page(ping, "ping", ports)
    })
}

/// Has the table's entry point serve `page`, which is `ping` or `metrics`.
fn serve_page(keys: &mut Keys, page: &str, ports: &mut Vec<Port>) -> Result<(), String> {
    let line = keys.line_of("entryPoint");
    let name = keys.text("entryPoint")?.map(|it| it.to_ascii_lowercase());
    let name = name.unwrap_or_else(|| INTERNAL_ENTRY_POINT.to_owned());
    if keys.flag("manualRouting")? == Some(true) {
        return Ok(());
    }
    if name == INTERNAL_ENTRY_POINT && ports.iter().all(|port| port.name != name) {
        let mut port = Port::new(&name, ":8080")?;
        port.kind = Some(Kind::Plain);
        ports.push(port);
    }
    if ports.iter().all(|port| port.name != name) {
        let effect = format!("no entry point has this name, so /{page} is not served");
        keys.unsupported(line, "entryPoint", effect);
        return Ok(());
    }
    keys.out
        .set(&["traefik", "entry_points", &name, page], true);
    let middlewares = keys
        .out
        .get(&["traefik", "entry_points", &name, "middlewares"]);
    let mut middlewares = middlewares
        .and_then(|it| it.as_array())
        .into_iter()
        .flatten();
    let is_in_catalog = |name: &str| !name.to_ascii_lowercase().ends_with("@file");
    if page == "metrics" && middlewares.any(|it| it.as_str().is_some_and(is_in_catalog)) {
        let effect = "/metrics is shut, since only middlewares @file can guard it, and this entry point has another";
        keys.unsupported(line, "entryPoint", effect);
    }
    Ok(())
}

fn log(keys: &mut Keys) -> Result<(), String> {
    if is_json(keys)? {
        keys.out.set(&["log_format"], "json");
    }
    keys.differ(&["level"], "the variable TAGWAY_LOG sets the level");
    keys.differ(
        &[
            "filePath",
            "maxSize",
            "maxAge",
            "maxBackups",
            "compress",
            "noColor",
            "otlp",
        ],
        "tagway writes its log to standard error",
    );
    Ok(())
}

fn access_log(keys: &mut Keys) -> Result<(), String> {
    let path = keys.text("filePath")?.unwrap_or_else(|| "-".into());
    keys.out.set(&["access_log"], path);
    let format = if is_json(keys)? { "json" } else { "combined" };
    keys.out.set(&["access_log_format"], format);
    let effect = "the log has every request, with tagway's own fields and without the query";
    keys.difference(keys.line(), "", effect);
    keys.discard(&["filters", "fields", "bufferingSize", "addInternals"]);
    keys.differ(
        &["otlp", "dualOutput"],
        "the log goes only to its file, or to standard output",
    );
    Ok(())
}

fn is_json(keys: &mut Keys) -> Result<bool, String> {
    let format = keys.text("format")?;
    Ok(format.is_some_and(|format| format.eq_ignore_ascii_case("json")))
}

fn tracing(keys: &mut Keys) -> Result<(), String> {
    let other_exporters = [
        "otlp.grpc",
        "jaeger",
        "zipkin",
        "datadog",
        "instana",
        "haystack",
        "elastic",
    ];
    let has_other = other_exporters
        .iter()
        .any(|key| keys.rest().get(key).is_some());
    let effect =
        "no spans are sent there: tagway exports only by OTLP over HTTP, so give --otlp-endpoint";
    keys.refuse(&other_exporters, effect);
    let endpoint = keys.text("otlp.http.endpoint")?;
    let default = (!has_other).then(|| "https://localhost:4318".to_owned());
    if let Some(endpoint) = endpoint.or(default) {
        keys.out.set(&["otlp_endpoint"], endpoint);
    }
    let effect = "the headers are not sent: put them in the variable OTEL_EXPORTER_OTLP_HEADERS";
    keys.refuse(&["otlp.http.headers"], effect);
    keys.refuse(
        &["otlp.http.tls"],
        "the collector is verified by the system's roots",
    );
    keys.differ(
        &["serviceName"],
        "the variable OTEL_SERVICE_NAME sets the name",
    );
    let effect = "the variables OTEL_TRACES_SAMPLER and OTEL_TRACES_SAMPLER_ARG set the rate";
    keys.differ(&["sampleRate"], effect);
    let effect = "the variable OTEL_RESOURCE_ATTRIBUTES sets these";
    keys.differ(&["resourceAttributes", "globalAttributes"], effect);
    keys.differ(
        &[
            "addInternals",
            "capturedRequestHeaders",
            "capturedResponseHeaders",
            "safeQueryParams",
            "spanNameLimit",
        ],
        "spans have tagway's own names and attributes",
    );
    keys.discard_if_empty("otlp.http");
    keys.discard_if_empty("otlp");
    Ok(())
}
