//! Reads the settings for traces from `--otlp-endpoint` and the standard `OTEL_*` variables.
//!
//! A platform may set these variables for every program that it runs, so a bad one never stops a
//! start. It becomes a warning, and its default applies. The SDK would ignore it in silence.

use std::ops::RangeInclusive;
use std::time::Duration;

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use opentelemetry_sdk::trace::Sampler;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use tagway_config::{Secret, StartupSettings};

const TRACES_PATH: &str = "/v1/traces";
const TRACES_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
const KNOWN_METHODS: &str = "CONNECT,DELETE,GET,HEAD,OPTIONS,PATCH,POST,PUT,QUERY,TRACE";
const MILLISECONDS: RangeInclusive<usize> = 1..=3_600_000;
/// The queue's slots are allocated at the start, so their number has a limit.
const SPANS: RangeInclusive<usize> = 1..=1_000_000;

/// The settings for traces, which only a restart changes.
#[derive(Debug)]
pub struct TraceSettings {
    /// Where spans are posted. The URL's user and password have been moved to `headers`.
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    pub(super) timeout: Duration,
    pub(super) resource: Resource,
    /// Whether the client's sampled flag takes precedence over `sampler`.
    pub(super) follows_parent: bool,
    pub(super) sampler: Sampler,
    pub(super) queue_size: usize,
    pub(super) batch_size: usize,
    pub(super) batch_delay: Duration,
    pub(super) known_methods: Vec<String>,
    pub(super) shows_query: bool,
}

impl TraceSettings {
    /// Returns the settings, or `None` if tracing is off, and a warning for each bad variable.
    pub fn from_env(startup: &StartupSettings) -> (Option<Self>, Vec<String>) {
        let mut reader = Reader::default();
        (reader.settings(startup), reader.warnings)
    }

    pub fn uses_tls(&self) -> bool {
        self.url.scheme() == "https"
    }
}

/// A variable that is set, with its value trimmed.
struct Variable {
    name: String,
    value: String,
}

impl Variable {
    /// Returns `None` for a variable that is unset or blank.
    fn get(name: &str) -> Option<Self> {
        let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
        let name = name.to_owned();
        (!value.is_empty()).then_some(Self { name, value })
    }

    /// The exporter's variable for traces, or else the one for all signals.
    fn of_exporter(suffix: &str) -> Option<Self> {
        Self::get(&format!("OTEL_EXPORTER_OTLP_TRACES_{suffix}"))
            .or_else(|| Self::get(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
    }

    fn is(&self, word: &str) -> bool {
        self.value.eq_ignore_ascii_case(word)
    }

    fn items(&self) -> impl Iterator<Item = &str> {
        let items = self.value.split(',').map(str::trim);
        items.filter(|item| !item.is_empty())
    }

    /// The items of a list like `a=1,b=2`, with their values percent-decoded. An item of another
    /// form is `None`.
    fn pairs(&self) -> impl Iterator<Item = Option<(&str, String)>> {
        self.items().map(|item| {
            let (key, value) = item.split_once('=').filter(|(key, _)| !key.is_empty())?;
            let value = percent_decode_str(value.trim()).decode_utf8_lossy();
            Some((key.trim(), value.into_owned()))
        })
    }
}

#[derive(Default)]
struct Reader {
    warnings: Vec<String>,
}

impl Reader {
    fn settings(&mut self, startup: &StartupSettings) -> Option<TraceSettings> {
        let flag = startup.otlp_endpoint.as_ref().map(|url: &Secret| Variable {
            name: "--otlp-endpoint".to_owned(),
            value: url.reveal().to_owned(),
        });
        let has_flag = flag.is_some();
        let endpoint = flag.or_else(|| Variable::of_exporter("ENDPOINT"))?;
        if self.is_disabled() || !self.check_protocol(has_flag) {
            return None;
        }
        let mut url = self.url(&endpoint)?;
        let mut headers = self.headers();
        if let Some(login) = take_login(&mut url) {
            headers.entry(AUTHORIZATION).or_insert(login);
        }
        headers.values_mut().for_each(|it| it.set_sensitive(true));
        if let Some(compression) = Variable::of_exporter("COMPRESSION").filter(|it| !it.is("none"))
        {
            self.warn(
                &compression,
                "but tagway sends spans uncompressed: set it to none",
            );
        }
        let (follows_parent, sampler) = self.sampler();
        let methods = Variable::get("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS");
        let methods = methods.as_ref().map_or(KNOWN_METHODS, |it| &it.value);
        Some(TraceSettings {
            url,
            headers,
            timeout: self.duration(Variable::of_exporter("TIMEOUT"), 5000),
            resource: self.resource(),
            follows_parent,
            sampler,
            queue_size: self.number(Variable::get("OTEL_BSP_MAX_QUEUE_SIZE"), SPANS, 8192),
            batch_size: self.number(Variable::get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE"), SPANS, 512),
            batch_delay: self.duration(Variable::get("OTEL_BSP_SCHEDULE_DELAY"), 1000),
            known_methods: methods.split(',').map(|it| it.trim().to_owned()).collect(),
            shows_query: startup.log.access_query,
        })
    }

    /// Adds a warning that quotes the value, which therefore must not be a secret.
    fn warn(&mut self, Variable { name, value }: &Variable, complaint: &str) {
        self.warnings
            .push(format!("{name} is {value:?}, {complaint}"));
    }

    fn is_disabled(&mut self) -> bool {
        if let Some(disabled) = Variable::get("OTEL_SDK_DISABLED") {
            if disabled.is("true") {
                return true;
            }
            if !disabled.is("false") {
                self.warn(&disabled, "so traces stay on: set it to true or false");
            }
        }
        let Some(exporters) = Variable::get("OTEL_TRACES_EXPORTER") else {
            return false;
        };
        let has_otlp = exporters.items().any(|it| it.eq_ignore_ascii_case("otlp"));
        if !has_otlp && !exporters.is("none") {
            self.warn(&exporters, "so traces are off: set it to otlp or none");
        }
        !has_otlp
    }

    /// Returns whether the endpoint can be expected to take protobuf over HTTP.
    fn check_protocol(&mut self, has_flag: bool) -> bool {
        let protocol = Variable::of_exporter("PROTOCOL");
        let Some(protocol) = protocol.filter(|it| !it.is("http/protobuf")) else {
            return true;
        };
        // The variables' endpoint is then a gRPC port. The flag always names one for HTTP.
        if protocol.is("grpc") && !has_flag {
            let complaint = "which tagway does not speak, so traces are off: set it to \
                http/protobuf, and use the collector's port for HTTP, which is usually 4318";
            self.warn(&protocol, complaint);
            return false;
        }
        let complaint = "but tagway sends spans only as http/protobuf: set it to that";
        self.warn(&protocol, complaint);
        true
    }

    fn url(&mut self, endpoint: &Variable) -> Option<Url> {
        let url = Url::parse(&endpoint.value).ok();
        let Some(mut url) = url.filter(|url| matches!(url.scheme(), "http" | "https")) else {
            self.warnings.push(format!(
                "{} is not an http:// or https:// URL, so traces are off: write it like http://localhost:4318",
                endpoint.name
            ));
            return None;
        };
        let base = url.path().trim_end_matches('/');
        // The variable for traces names the whole path, if it names any.
        if endpoint.name != TRACES_ENDPOINT || base.is_empty() {
            let base = base.strip_suffix(TRACES_PATH).unwrap_or(base);
            url.set_path(&format!("{base}{TRACES_PATH}"));
        }
        Some(url)
    }

    fn headers(&mut self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let Some(variable) = Variable::of_exporter("HEADERS") else {
            return headers;
        };
        for (index, pair) in variable.pairs().enumerate() {
            if let Some((name, value)) = pair
                && let (Ok(name), Ok(value)) = (name.parse::<HeaderName>(), value.parse())
            {
                headers.insert(name, value);
            } else {
                self.warn_of_item(&variable, index);
            }
        }
        headers
    }

    /// Names a list's bad item by its place, since the item may be a secret.
    fn warn_of_item(&mut self, variable: &Variable, index: usize) {
        let (name, place) = (&variable.name, index + 1);
        self.warnings.push(format!(
            "item {place} of {name} is left out: write the list like name=value,name=value"
        ));
    }

    /// The attributes that describe this process. A later one replaces an earlier one.
    fn resource(&mut self) -> Resource {
        let mut attributes = vec![
            KeyValue::new("service.name", "tagway"),
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
        ];
        if let Ok(host) = nix::unistd::gethostname() {
            attributes.push(KeyValue::new("host.name", host.display().to_string()));
        }
        if let Some(variable) = Variable::get("OTEL_RESOURCE_ATTRIBUTES") {
            for (index, pair) in variable.pairs().enumerate() {
                match pair {
                    Some((key, value)) => attributes.push(KeyValue::new(key.to_owned(), value)),
                    None => self.warn_of_item(&variable, index),
                }
            }
        }
        if let Some(name) = Variable::get("OTEL_SERVICE_NAME") {
            attributes.push(KeyValue::new("service.name", name.value));
        }
        Resource::builder_empty()
            .with_detector(Box::new(TelemetryResourceDetector))
            .with_attributes(attributes)
            .build()
    }

    /// Returns whether the client's flag is followed, and the sampler for the other requests.
    fn sampler(&mut self) -> (bool, Sampler) {
        let default = (true, Sampler::AlwaysOn);
        let Some(variable) = Variable::get("OTEL_TRACES_SAMPLER") else {
            return default;
        };
        let name = variable.value.to_ascii_lowercase().replace('-', "_");
        let root = name.strip_prefix("parentbased_");
        let sampler = match root.unwrap_or(&name) {
            "always_on" => Sampler::AlwaysOn,
            "always_off" => Sampler::AlwaysOff,
            "traceidratio" => Sampler::TraceIdRatioBased(self.ratio()),
            _ => {
                let complaint = "so parentbased_always_on is used: set it to always_on, always_off \
                    or traceidratio, with or without parentbased_ in front";
                self.warn(&variable, complaint);
                return default;
            }
        };
        (root.is_some(), sampler)
    }

    fn ratio(&mut self) -> f64 {
        let Some(variable) = Variable::get("OTEL_TRACES_SAMPLER_ARG") else {
            return 1.0;
        };
        let ratio = variable.value.parse::<f64>().ok();
        ratio
            .filter(|it| (0.0..=1.0).contains(it))
            .unwrap_or_else(|| {
                self.warn(
                    &variable,
                    "so 1 is used: set it to a number from 0 to 1, such as 0.01",
                );
                1.0
            })
    }

    fn duration(&mut self, variable: Option<Variable>, default_millis: usize) -> Duration {
        Duration::from_millis(self.number(variable, MILLISECONDS, default_millis) as u64)
    }

    fn number(
        &mut self,
        variable: Option<Variable>,
        range: RangeInclusive<usize>,
        default: usize,
    ) -> usize {
        let Some(variable) = variable else {
            return default;
        };
        let number = variable.value.parse::<usize>().ok();
        number.filter(|it| range.contains(it)).unwrap_or_else(|| {
            let (least, most) = (range.start(), range.end());
            let advice = format!("set it to a whole number from {least} to {most}");
            self.warn(&variable, &format!("so {default} is used: {advice}"));
            default
        })
    }
}

/// Removes the user and password from `url`, and returns them as a value for `Authorization`.
fn take_login(url: &mut Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let login: Vec<u8> = percent_decode_str(&login).collect();
    url.set_username("").ok()?;
    url.set_password(None).ok()?;
    format!("Basic {}", BASE64_STANDARD.encode(login))
        .parse()
        .ok()
}
