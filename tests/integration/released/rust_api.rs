//! Every released item of the three library crates, used so that a break fails to compile.
//!
//! Add to these lists. A line that has to change is a break for someone's code.

#![allow(clippy::type_complexity, reason = "the types are the released ones")]

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::error::Error;
use std::fmt::{Debug, Display};
use std::hash::Hash;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{HeaderName, HeaderValue, StatusCode, Uri};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tagway_config::*;
use tagway_discovery::*;
use tagway_proxy::Fixture;
use tokio::sync::watch;

#[test]
fn constants_keep_their_values() {
    assert_eq!((TAG_PREFIX, MAX_PATH_SEGMENTS), ("tagway.", 32_usize));
    let colors = ["color-live-pool", "color-last-pool", "color-stage-pool"];
    let others = ["split", "drain", "rollout"];
    let keys: [&str; 6] = POLICY_KEYS;
    assert_eq!(keys[..], [colors, others].concat());
    assert_eq!(Role::ALL.map(Role::key), colors);
    assert_eq!([Split::KEY, Drained::KEY, Rollout::KEY], others);
    assert_eq!(Policy::KEY_STARTS, ["color-", "split", "drain", "rollout"]);
    assert_eq!(Dialect::ALL, [Dialect::Fabio, Dialect::Traefik]);
    assert_eq!(
        (Drained::MAX_LEN, Percent::ALL.number()),
        (16_384_usize, 100.0)
    );
}

/// A value for code that is compiled and never run.
fn any<T>() -> T {
    unreachable!()
}

/// Reads each field, of structs that may gain others.
macro_rules! open_structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(const _: fn(&$name) = |it| { $(let _: &$type = &it.$field;)* };)*
    };
}

/// Writes a literal, which a new field breaks.
macro_rules! closed_structs {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(const _: fn() = || { let _ = $name { $($field: any::<$type>()),* }; };)*
    };
}

/// Builds each variant, of enums that may gain others.
macro_rules! open_enums {
    ($($name:ident { $($variant:ident $(($($type:ty),*))? $({ $($field:ident: $of:ty),* })?),* $(,)? })*) => {
        $($(const _: fn() -> $name = || {
            $name::$variant $(($(any::<$type>()),*))? $({ $($field: any::<$of>()),* })?
        };)*)*
    };
}

/// Also matches with no wildcard, which a new variant breaks.
macro_rules! closed_enums {
    ($($name:ident { $($variant:ident $(($($type:ty),*))? $({ $($field:ident: $of:ty),* })?),* $(,)? })*) => {
        open_enums! { $($name { $($variant $(($($type),*))? $({ $($field: $of),* })?),* })* }
        $(const _: fn(&$name) = |it| match it { $($name::$variant { .. } => ()),* };)*
    };
}

macro_rules! signatures {
    ($($item:path: $type:ty;)*) => { $(const _: $type = $item;)* };
}

macro_rules! implementors {
    ($([$($bound:tt)*] $($name:ident)*;)*) => {
        $(const _: fn() = || {
            fn implements<T: $($bound)*>() {}
            $(implements::<$name>();)*
        };)*
    };
}

open_structs! {
    AcmeSettings {
        directory: String, email: Option<String>, ca: Option<CertificateFile>,
        renew_before: Option<Duration>,
    }
    AddedInstance { service: String, address: Address, tags: Vec<String> }
    FabioSettings { prefix: String }
    Note { tag: String, text: String, unsupported: bool }
    NativeTags { tags: Vec<String>, config: String, caveats: BTreeSet<String> }
    CheckedTags { read: InstanceTags, errors: Vec<String>, warnings: Vec<String> }
    TraefikSettings { prefix: String, exposed_by_default: bool }
    InlineFilter { name: String, spec: FilterSpec }
    JobReport { services: usize, errors: Vec<String>, warnings: Vec<String> }
    Limits {
        connections: NonZeroUsize, header_size: u64, body_size: u64, header_timeout: Duration,
        idle_timeout: Duration, read_timeout: Duration, write_timeout: Duration,
        stream_timeout: Duration,
    }
    UpstreamSettings {
        max_requests: NonZeroUsize, connect_timeout: Duration, idle_timeout: Duration,
        slow_start: Duration, fail_open: bool, ca: Option<CertificateFile>,
        client_cert: Option<CertificateFile>, client_key: Option<KeyFile>,
    }
    LogSettings {
        format: LogFormat, access: Option<PathBuf>, access_format: AccessLogFormat,
        access_query: bool,
    }
    Policy {
        colors: BTreeMap<Role, PoolName>, split: Option<Split>, drained: Drained,
        rollout: Option<Rollout>,
    }
    Rollout {
        run: u64, plan: RolloutPlan, colors: Option<(String, String)>, members: BTreeSet<String>,
        deployment: Option<(String, String)>, phase: Phase, step: usize, since: u64,
        reason: String, evidence: [Evidence; 2], approved: bool, settled: bool, announced: bool,
    }
    RolloutPlan {
        steps: Vec<Percent>, interval: Duration, min_requests: u64, confirm: bool,
        tolerance: Tolerance,
    }
    Tolerance { errors: Percent, latency: Percent, latency_floor: Duration }
    Matcher {
        host: HostPattern, path: String, conditions: BTreeSet<Condition>, tcp: bool,
        ranked: Option<Arc<Ranked>>,
    }
    RouteSpec {
        origin: String, matcher: Matcher, listeners: Vec<String>, pool: Option<PoolRef>,
        datacenter: Option<String>, filters: Vec<FilterRef>, action: Action,
        forwarding: Forwarding, bad_gateway_when_empty: bool, sharing: Option<Sharing>,
    }
    Forwarding {
        strip: String, prepend: String, host: Option<HeaderValue>, own_host: bool,
        port: Option<u16>, ends_tls: bool, timeout: Option<Duration>, protocol: Protocol,
        trust_any_certificate: bool, proxy_protocol: Option<ProxyProtocol>,
    }
    Ranked { dialect: Dialect, priority: i64, text: String, rule: Rule }
    Sharing { group: String, weight: Weight, health: HealthRule }
    Config {
        startup: StartupSettings, routing: RoutingSettings, traffic: TrafficSettings,
        limits: Limits, tls: TlsSettings, acme: Option<AcmeSettings>, upstream: UpstreamSettings,
        filters: BTreeMap<String, FilterSpec>, listener_filters: BTreeMap<String, Vec<FilterRef>>,
        proxy_protocol: BTreeMap<String, Networks>, rollout_webhook: Option<Secret>,
        admin_token: Option<Secret>, admin_read_token: Option<Secret>,
        instances: Vec<(String, String, Registration)>,
    }
    StartupSettings {
        listeners: Vec<Listener>, admin: SocketAddr, consul: Switch, consul_connections: usize,
        nomad: Switch, nomad_namespaces: Vec<String>, datacenter: Option<String>,
        nomad_datacenter: Option<String>, failover: Vec<String>, kv_prefix: String,
        secret_prefix: String, state_dir: Option<PathBuf>, threads: Option<NonZeroUsize>,
        reuse_port: bool, register_as: Option<String>, hold_grace: Duration, log: LogSettings,
    }
    RoutingSettings {
        known: Vocabulary, default_listeners: Vec<String>, color_routes: bool,
        dialects: Vec<Dialect>, fabio: FabioSettings, traefik: TraefikSettings,
        canary_percent: Percent, routes: BTreeMap<String, Vec<ConfigRoute>>,
        clashes: BTreeMap<Matcher, ClashRule>,
    }
    TrafficSettings {
        trusted_proxies: Networks, pool_header_from: Networks, merge_slashes: bool, h2c: bool,
        fast_path: bool, timeout: Duration, shutdown_delay: Duration, drain_timeout: Duration,
    }
    ConfigRoute { spec: RouteSpec, weight: f64 }
    Vocabulary {
        colors: Colors, listeners: Option<Vec<String>>, filters: Option<BTreeMap<String, bool>>,
    }
    Overrides {
        listen: Vec<Listener>, listen_tls: Option<Vec<Listener>>,
        listen_tcp: Option<Vec<Listener>>, cert_dir: Option<PathBuf>, admin: Option<SocketAddr>,
        admin_token: Option<Secret>, admin_read_token: Option<Secret>, consul: Option<Switch>,
        nomad: Option<Switch>, nomad_namespaces: Vec<String>, datacenter: Option<String>,
        nomad_datacenter: Option<String>, failover: Vec<String>, kv_prefix: Option<String>,
        secret_prefix: Option<String>, color_routes: Option<bool>, tags: Vec<String>,
        state_dir: Option<PathBuf>, threads: Option<NonZeroUsize>, reuse_port: Option<bool>,
        fast_path: Option<bool>, register_as: Option<String>, shutdown_delay: Option<Duration>,
        drain_timeout: Option<Duration>, log_format: Option<LogFormat>,
        access_log: Option<PathBuf>, access_log_format: Option<AccessLogFormat>,
    }
    Listener { name: String, address: SocketAddr, tls: bool, tcp: bool }
    InstanceTags {
        pool: PoolName, routes: Vec<RouteSpec>, weight: Option<u32>,
        canary_percent: Option<Percent>, sticky: Option<Sticky>, check: Option<Check>,
        rollout: Option<RolloutPlan>, errors: Vec<TagError>, notes: BTreeSet<Note>,
        exports: BTreeMap<String, Vec<String>>, imports: BTreeSet<String>,
    }
    TlsSettings {
        cert_dir: Option<PathBuf>, client_ca: Option<PathBuf>, client_auth: Option<ClientAuth>,
        redirect: bool, redirect_port: Option<NonZeroU16>, hsts: Option<Duration>,
        hsts_subdomains: bool,
    }
    ConsulSettings {
        kv_prefix: String, max_connections: usize, failover: Vec<String>,
        fabio_path: watch::Receiver<Option<String>>,
    }
    Changes {
        instances: BTreeMap<(String, Source), Vec<Instance>>,
        policies: BTreeMap<String, PolicyKeys>, commands: Option<FabioKeys>, loaded: bool,
    }
    SourceStatus { source: Source, loaded: bool, failure: Option<(String, Duration)> }
    Instance {
        source: Source, service: String, id: String, node: String, datacenter: String,
        address: Address, socket: Option<SocketAddr>, tags: Vec<String>, weight: u32,
        health: Health, own_checks: Option<OwnChecks>, registered: u64, held: bool,
        placement: Placement, stopping: bool,
    }
    Deployment { id: String, namespace: String, status: String, status_description: String }
    NomadSettings { namespaces: Vec<String>, policy_prefix: Option<String> }
}

closed_structs! {
    Context {
        service: &str, datacenter: &str, settings: &RoutingSettings, definitions: &Definitions,
    }
    Login {
        users: Htpasswd, challenge: String, forwards_password: bool,
        user_header: Option<HeaderName>,
    }
    AuthService {
        url: Uri, timeout: Duration, verifies_certificate: bool, sees_edits: bool,
        keeps_method: bool, send_headers: Vec<HeaderName>, copy_headers: Vec<HeaderName>,
        copy_matching: Option<Pattern>, copy_cookies: Vec<String>, resolves_location: bool,
        sign_in: Option<String>, failure: StatusCode,
    }
    Rate { key: ClientKey, interval: Duration, burst: NonZeroU32, patience: Duration }
    UrlRedirect {
        from: Pattern, to: String, code_for_get: StatusCode, code_for_others: StatusCode,
        public_origin: bool,
    }
    CorsLists {
        origins: Vec<String>, origin_patterns: Vec<Pattern>,
        on_preflight: Vec<(HeaderName, HeaderValue)>, on_response: Vec<(HeaderName, HeaderValue)>,
        varies: bool,
    }
    Locality { local: Option<&str>, failover: &[String] }
    Problem { kind: String, service: Option<String>, instance: Option<String>, message: String }
    Registration {
        address: Address, tags: Vec<String>, weight: u32, checks: Vec<Check>,
        ttl: Option<Duration>,
    }
    Check { probe: Probe, interval: Duration, timeout: Duration }
    Evidence { requests: u64, errors: u64, p50_micros: Option<u64>, p99_micros: Option<u64> }
    Selector { names: BTreeSet<String>, tags: BTreeSet<String>, tag_prefixes: BTreeSet<String> }
}

open_enums! {
    Dialect { Fabio, Traefik }
    Text { Is(String), StartsWith(String), Matches(Pattern) }
    WriteError { Refused(String), Store(String) }
    Source { Registry, Consul, Nomad, Fabio, Remote(Remote) }
}

closed_enums! {
    FilterRef {
        Allow(Networks), Deny(Networks), Named { name: Arc<str>, is_guard: bool },
        Inline(Arc<InlineFilter>),
    }
    FilterSpec {
        Allow { networks: Networks }, Deny { networks: Networks }, BasicAuth { users: Htpasswd },
        ForwardAuth { url: Uri, copy_headers: Vec<HeaderName>, timeout: Duration },
        RateLimit { requests: NonZeroU32, per: Duration, burst: Option<NonZeroU32> },
        Headers { request: HeaderEdits, response: HeaderEdits },
        Cors { origins: Vec<String>, credentials: bool, expose: Vec<HeaderName>, max_age: Duration },
        Redirect { from: Pattern, to: String, code: StatusCode },
        Rewrite { from: Pattern, to: String }, Compress {}, Sticky { cookie: String },
        Mirror { pool: String, percent: Option<Percent> }, EditPath(PathEdit),
        EveryHop { networks: Networks, allow: bool },
        AllowBy { key: ClientKey, networks: Networks, refusal: StatusCode },
        AllowHosts { hosts: Vec<String>, claims: Vec<HeaderName>, refusal: StatusCode },
        Login(Login), AuthService(Box<AuthService>), Rate(Rate),
        InFlight { key: ClientKey, limit: u64 }, BodyLimit(u64), RedirectUrl(UrlRedirect),
        CorsLists(CorsLists), HttpsHeaders(HeaderEdits),
        StickyWith { cookie: String, attributes: String },
    }
    ClientKey {
        Address, Peer, Hop(NonZeroUsize), LastHopOutside(Networks), Header(HeaderName), Host,
    }
    PathEdit {
        StripPrefix(Vec<String>), StripPrefixToEmpty(Vec<String>), StripPattern(Vec<Pattern>),
        Prepend(String), Replace(Pattern, String),
    }
    LogFormat { Text, Json }
    AccessLogFormat { Json, Combined }
    BadPath { NotAbsolute, BrokenEscape }
    Role { Live, Last, Stage }
    PoolRef { Pool(PoolName), Role(Role) }
    Probe { Http(String), Tcp }
    Phase { Running, Paused, Passed, Promoting, Promoted, Failed, Ended }
    Condition {
        Header(String, Option<String>), Cookie(String, Option<String>), Method(BTreeSet<String>),
    }
    Action { Forward, Respond(StatusCode), Redirect(StatusCode, String), Shut }
    Protocol { Http, Https, H2c, Grpc, Grpcs, Tcp }
    Rule {
        All(Vec<Rule>), Any(Vec<Rule>), Not(Box<Rule>), Host(Text), Authority(Text), Path(Text),
        Method(String), Header(String, Text), Query(String, Text), Client(Networks), Https,
    }
    Weight { Relative(u32), Fraction(f64), Divided { fraction: f64, id: usize } }
    HealthRule { NoneCritical, AllPassing, OnePassing }
    ProxyProtocol { V1, V2 }
    ClashRule { Owner(String), Share }
    Switch { Off, On(Option<String>) }
    Sticky { Cookie(String), Header(HeaderName), Ip }
    ClientAuth { Required, Optional }
    Health { Passing, Warning, Critical, Maintenance }
    OwnChecks { Absent, NonePasses, OnePasses }
    Placement { Regular, Canary, Unclassified }
    RegistryError { Invalid(String), Fixed(String), Full(String) }
    Put { Created, Changed, Renewed }
    StoreError { Unavailable(String), Damaged(String), OtherFormat(String, u32) }
}

signatures! {
    AcmeSettings::allows: fn(&AcmeSettings, &str) -> bool;
    Address::new: fn(&str, u16) -> Address;
    Address::host: fn(&Address) -> &str;
    Address::port: fn(&Address) -> u16;
    Address::literal: fn(&Address) -> Option<SocketAddr>;
    Definitions::set: fn(&mut Definitions, &str, BTreeMap<String, Vec<String>>) -> BTreeSet<String>;
    AddedInstance::all_in: fn(&FabioKeys) -> BTreeSet<AddedInstance>;
    FabioCommands::parse: fn(&FabioKeys, &RoutingSettings) -> FabioCommands;
    FabioCommands::problems: fn(&FabioCommands) -> &[Problem];
    FabioCommands::apply: fn(&FabioCommands, &str, &Address, &[String], &mut Vec<Arc<RouteSpec>>);
    FabioSettings::kv_path: fn(&FabioSettings) -> Option<&str>;
    Dialect::is_used_by: fn(Dialect, &[String], &RoutingSettings) -> bool;
    Dialect::advice_when_off: fn(Dialect, &RoutingSettings) -> String;
    Dialect::prefix: fn(Dialect, &RoutingSettings) -> String;
    InstanceTags::read_all: fn(&[String], &Context<'_>) -> InstanceTags;
    InstanceTags::parse: fn(&[String], &Vocabulary) -> InstanceTags;
    InstanceTags::add_color_routes: fn(&mut InstanceTags, &str);
    check_tags: fn(&[(&str, &[String])], &RoutingSettings) -> Vec<CheckedTags>;
    json_schema: fn() -> Value;
    check_job: fn(&str, &RoutingSettings) -> Result<JobReport, String>;
    mask: fn(&str) -> String;
    normalize_path: fn(&str, bool) -> Result<Cow<'_, str>, BadPath>;
    upper_case_escapes: fn(&str) -> Cow<'_, str>;
    strip_path_prefix: for<'a> fn(&'a str, &str) -> Option<&'a str>;
    check_name: fn(&str) -> Result<(), String>;
    closest: for<'a> fn(&str, &[&'a str]) -> Option<&'a str>;
    parse_duration: fn(&str) -> Result<Duration, String>;
    watch_file: fn(&Path) -> io::Result<FileWatch>;
    Drained::entry: fn(&str, &str) -> String;
    Drained::contains: fn(&Drained, &str, &str) -> bool;
    Drained::add: fn(&mut Drained, &str, &str) -> Result<(), String>;
    Drained::remove: fn(&mut Drained, &str, &str);
    Config::load: fn(Option<&Path>, &Overrides) -> Result<Config, ConfigError>;
    Config::parse: fn(&str, &str, &Overrides) -> Result<Config, ConfigError>;
    FilterRef::is_guard: fn(&FilterRef) -> bool;
    FilterSpec::kind: fn(&FilterSpec) -> &'static str;
    AuthService::new: fn(Uri, Duration, Vec<HeaderName>) -> AuthService;
    Locality::distance: fn(&Locality<'static>, &str) -> usize;
    Networks::contains: fn(&Networks, IpAddr) -> bool;
    CertificateFile::der: fn(&CertificateFile) -> &[Vec<u8>];
    KeyFile::der: fn(&KeyFile) -> &[u8];
    Policy::read: fn(&BTreeMap<String, String>, &Policy, &Colors) -> (Policy, Vec<String>);
    Policy::promote: fn(&Policy, &mut BTreeMap<String, String>) -> Result<PoolName, String>;
    Split::giving: fn(&PoolName, Percent, &PoolName) -> Split;
    Split::without_canaries: fn(&Split) -> Option<Split>;
    Split::weights: fn(&Split) -> &BTreeMap<PoolName, f64>;
    PoolName::is_canary: fn(&PoolName) -> bool;
    PoolName::has_color: fn(&PoolName) -> bool;
    PoolName::with_canary: fn(&PoolName, bool) -> PoolName;
    Role::name: fn(Role) -> &'static str;
    Role::key: fn(Role) -> &'static str;
    Colors::base_pool: fn(&Colors, &str) -> Result<PoolName, String>;
    Colors::pool: fn(&Colors, &str) -> Result<PoolName, String>;
    Colors::pool_or_role: fn(&Colors, &str) -> Result<PoolRef, String>;
    Percent::number: fn(Percent) -> f64;
    Percent::fraction: fn(Percent) -> f64;
    Problem::in_service: fn(Problem, &str) -> Problem;
    Problem::on_instance: fn(Problem, &str) -> Problem;
    Registration::validate: fn(&Registration) -> Result<(), String>;
    Rollout::new: fn(RolloutPlan, BTreeSet<String>, &str, u64) -> Rollout;
    Rollout::is_live: fn(&Rollout) -> bool;
    Rollout::share: fn(&Rollout) -> Percent;
    RolloutPlan::amended: fn(RolloutPlan, &str) -> Result<RolloutPlan, String>;
    Matcher::parse: fn(&str) -> Result<Matcher, String>;
    Matcher::without_conditions: fn(&Matcher) -> Matcher;
    HostPattern::suffix: fn(&HostPattern) -> &str;
    HostPattern::is_exact: fn(&HostPattern) -> bool;
    HostPattern::matches: fn(&HostPattern, &str) -> bool;
    RouteSpec::listeners_or: for<'a> fn(&'a RouteSpec, &'a [String]) -> &'a [String];
    Protocol::is_tls: fn(Protocol) -> bool;
    Protocol::is_http2: fn(Protocol) -> bool;
    Protocol::is_grpc: fn(Protocol) -> bool;
    Text::accepts: fn(&Text, &str) -> bool;
    Rule::path_len: fn(&Rule) -> usize;
    Listener::flag: fn(&Listener) -> &'static str;
    Listener::parse_address: fn(&str) -> Result<SocketAddr, String>;
    Secret::new: fn(&str) -> Option<Secret>;
    Secret::reveal: fn(&Secret) -> &str;
    Consul::start:
        fn(ConsulSettings, &Feed, watch::Receiver<Selector>, Usage) -> Result<Consul, SettingError>;
    Consul::shared_store: fn(&Consul, &str) -> SharedStore;
    ConsulSettings::from_env: fn(Option<&str>) -> Result<ConsulSettings, SettingError>;
    Feed::prepare_for_outages: fn(&Feed, Duration, Option<&Path>);
    Feed::problems: fn(&Feed) -> Vec<Problem>;
    Feed::set_problem: fn(&Feed, &str, Option<Problem>);
    Feed::refused: fn(&Feed, &str, SocketAddr);
    Feed::stop_saving: fn(&Feed);
    Feed::sources: fn(&Feed) -> Vec<SourceStatus>;
    Feed::notice_unread_tags: fn(&Feed, &RoutingSettings);
    Health::serves: fn(Health) -> bool;
    Instance::allocation: fn(&Instance) -> Option<&str>;
    Instance::new: fn(Source, &str, &str, Address) -> Instance;
    LocalPolicy::start: fn(&Feed, Option<&Path>) -> LocalPolicy;
    Deployment::is_over: fn(&Deployment) -> bool;
    Deployment::has_canary: fn(&Deployment, &str) -> bool;
    Deployment::is_promoted: fn(&Deployment, &[&str]) -> bool;
    Deployment::allows_promotion: fn(&Deployment) -> bool;
    Nomad::start:
        fn(NomadSettings, &Feed, watch::Receiver<Selector>) -> Result<Nomad, SettingError>;
    Nomad::shared_store: fn(&Nomad, &str) -> SharedStore;
    NomadSettings::from_env: fn(Option<&str>) -> Result<NomadSettings, SettingError>;
    Registry::start: fn(&Feed, Option<&Path>, Vec<(String, String, Registration)>) -> Registry;
    Registry::set_fixed: fn(&Registry, Vec<(String, String, Registration)>);
    Selector::selects: fn(&Selector, &str, &[String]) -> bool;
    SharedStore::local: fn(Option<&Path>, &str) -> SharedStore;
    Source::name: fn(&Source) -> &str;
    Source::is_consul: fn(Source) -> bool;
    Source::remote_datacenter: fn(&Source) -> Option<&str>;
    Usage::marker: fn(&Usage, &str) -> UseMarker;
    Usage::take: fn(&Usage) -> HashSet<String>;
    UseMarker::mark: fn(&UseMarker);
    Version::ABSENT: Version;
    HeaderEdits: fn(Vec<(HeaderName, Option<HeaderValue>)>) -> HeaderEdits;
    Htpasswd: fn(BTreeMap<String, Secret>) -> Htpasswd;
    tagway_proxy::main: fn() -> ExitCode;
    Fixture::new: fn(Config) -> Fixture;
    Fixture::apply: fn(&mut Fixture, Changes);
    Fixture::matches: fn(&Fixture, &str, &str) -> bool;
    Fixture::picks: fn(&Fixture, &str, &str, Instant) -> bool;
}

implementors! {
    [Send + Sync] AccessLogFormat AcmeSettings Action AddedInstance Address AuthService BadPath
        CertificateFile Changes Check CheckedTags ClashRule ClientAuth ClientKey Colors Condition
        Config ConfigError ConfigRoute Consul ConsulSettings Context CorsLists Definitions
        Deployment Dialect Drained Evidence FabioCommands FabioSettings Feed FileWatch FilterRef
        FilterSpec Forwarding HeaderEdits Health HealthRule HostPattern Htpasswd InlineFilter
        Instance InstanceTags JobReport KeyFile Limits Listener LocalPolicy Locality Lock LogFormat
        LogSettings Login Matcher NativeTags Networks Nomad NomadSettings Note Overrides OwnChecks
        PathEdit Pattern Percent Phase Placement Policy PoolName PoolRef Probe Prober Problem
        Protocol ProxyProtocol Put Ranked Rate Registration Registry RegistryError Remote Role
        Rollout RolloutPlan RouteSpec RoutingSettings Rule Secret Selector SelfRegistration
        SettingError SharedStore Sharing Source SourceStatus Split StartupSettings Sticky
        StoreError Switch TagError Text TlsSettings Tolerance TraefikSettings TrafficSettings
        UpstreamSettings UrlRedirect Usage UseMarker Version Vocabulary Weight WriteError;
    [Debug] AccessLogFormat AcmeSettings Action AddedInstance Address AuthService BadPath
        CertificateFile Changes Check CheckedTags ClashRule ClientAuth ClientKey Colors Condition
        Config ConfigError ConfigRoute ConsulSettings Context CorsLists Definitions Deployment
        Dialect Drained Evidence FabioCommands FabioSettings Feed FileWatch FilterRef FilterSpec
        Forwarding HeaderEdits Health HealthRule HostPattern Htpasswd InlineFilter Instance
        InstanceTags JobReport KeyFile Limits Listener LocalPolicy Locality LogFormat LogSettings
        Login Matcher NativeTags Networks NomadSettings Note Overrides OwnChecks PathEdit Pattern
        Percent Phase Placement Policy PoolName PoolRef Probe Prober Protocol ProxyProtocol Put
        Ranked Rate Registration Registry RegistryError Remote Role Rollout RolloutPlan RouteSpec
        RoutingSettings Rule Secret Selector SelfRegistration SettingError Sharing Source
        SourceStatus Split StartupSettings Sticky StoreError Switch TagError Text TlsSettings
        Tolerance TraefikSettings TrafficSettings UpstreamSettings UrlRedirect Usage UseMarker
        Version Vocabulary Weight WriteError;
    [Clone] AccessLogFormat AcmeSettings Action AddedInstance Address AuthService BadPath
        CertificateFile Check ClashRule ClientAuth ClientKey Colors Condition Config ConfigError
        ConfigRoute Consul ConsulSettings Context CorsLists Deployment Dialect Drained Evidence
        FabioCommands FabioSettings Feed FilterRef FilterSpec Forwarding HeaderEdits Health
        HealthRule HostPattern Htpasswd Instance InstanceTags JobReport KeyFile Limits Listener
        LocalPolicy Locality LogFormat LogSettings Login Matcher NativeTags Networks Nomad
        NomadSettings Note Overrides OwnChecks PathEdit Pattern Percent Phase Placement Policy
        PoolName PoolRef Probe Prober Protocol ProxyProtocol Put Ranked Rate Registration Registry
        Remote Role Rollout RolloutPlan RouteSpec RoutingSettings Rule Secret Selector SharedStore
        Sharing Source SourceStatus Split StartupSettings Sticky Switch TagError Text TlsSettings
        Tolerance TraefikSettings TrafficSettings UpstreamSettings UrlRedirect Usage UseMarker
        Version Vocabulary Weight;
    [Copy] AccessLogFormat BadPath ClientAuth Context Dialect Evidence Health HealthRule Locality
        LogFormat OwnChecks Percent Phase Placement Protocol ProxyProtocol Put Remote Role Source
        Tolerance Version Weight;
    [Default] AccessLogFormat Action Changes Colors Config CorsLists Definitions Deployment Drained
        Evidence FabioCommands FabioSettings Feed Forwarding HeaderEdits HealthRule HostPattern
        InstanceTags Limits LogFormat Matcher NativeTags Networks Overrides Percent Placement
        Policy PoolName Prober Protocol RolloutPlan RouteSpec Selector TlsSettings TraefikSettings
        UpstreamSettings Usage;
    [PartialEq] AccessLogFormat AcmeSettings Action AddedInstance Address AuthService BadPath
        CertificateFile Check ClashRule ClientAuth ClientKey Colors Condition Config ConfigError
        ConfigRoute CorsLists Dialect Drained Evidence FabioCommands FabioSettings FilterRef
        FilterSpec Forwarding HeaderEdits Health HealthRule HostPattern Htpasswd InlineFilter
        Instance InstanceTags JobReport KeyFile Limits Listener LogFormat LogSettings Login Matcher
        NativeTags Networks Note OwnChecks PathEdit Pattern Percent Phase Placement Policy PoolName
        PoolRef Probe Protocol ProxyProtocol Put Ranked Rate Registration Remote Role Rollout
        RolloutPlan RouteSpec RoutingSettings Rule Secret Selector Sharing Source Split
        StartupSettings Sticky Switch TagError Text TlsSettings Tolerance TraefikSettings
        TrafficSettings UpstreamSettings UrlRedirect Version Vocabulary Weight;
    [Eq] AccessLogFormat Action AddedInstance Address BadPath Check ClashRule ClientAuth Colors
        Condition ConfigError Dialect Drained Evidence Forwarding Health HealthRule HostPattern
        Instance JobReport Listener LogFormat Matcher NativeTags Networks Note OwnChecks Pattern
        Percent Phase Placement PoolName PoolRef Probe Protocol ProxyProtocol Put Ranked
        Registration Remote Role Rule Secret Selector Source Sticky Switch TagError Text Version;
    [Ord] AddedInstance Address Condition Dialect Health HostPattern Matcher Networks Note Pattern
        Percent PoolName Ranked Remote Role Rule Source Text;
    [Hash] Address CertificateFile Check Condition Dialect HostPattern Matcher Networks Pattern
        PoolName Probe Ranked Remote Role Rule Source Text;
    [Display] Address BadPath Condition ConfigError Dialect Drained HostPattern Matcher Networks
        PoolName PoolRef Problem RegistryError Rollout RolloutPlan SettingError Split StoreError
        TagError WriteError;
    [FromStr] AccessLogFormat Address Dialect Listener LogFormat Percent Protocol ProxyProtocol
        RolloutPlan;
    [Error] BadPath ConfigError RegistryError SettingError StoreError TagError WriteError;
    [Serialize] Address Check Drained Evidence Health Instance NativeTags OwnChecks Phase Placement
        Policy PoolName Registration Remote Role Rollout RolloutPlan Source Split;
    [DeserializeOwned] AccessLogFormat AcmeSettings Address CertificateFile Check ClientAuth Colors
        Deployment Evidence FabioSettings FilterSpec HeaderEdits Health Htpasswd Instance KeyFile
        Limits Listener LogFormat Networks OwnChecks Pattern Percent Phase Placement Registration
        Remote Role Rollout RolloutPlan Secret Source Switch TlsSettings TraefikSettings
        UpstreamSettings;
    [TryFrom<String>] AccessLogFormat Address ClientAuth Listener LogFormat Pattern Remote
        RolloutPlan;
    [TryFrom<Vec<String>>] Colors Networks;
    [TryFrom<PathBuf>] CertificateFile Htpasswd KeyFile;
    [TryFrom<BTreeMap<String, String>>] HeaderEdits;
    [TryFrom<f64>] Percent;
    [From<&'static str>] Switch;
    [Into<String>] Address Remote RolloutPlan;
}

#[expect(dead_code, reason = "it only has to compile")]
fn generic_functions(settings: &RoutingSettings, rollout: &Rollout, mut drained: Drained) {
    let _: FabioKeys = BTreeMap::<String, String>::new();
    let _: PolicyKeys = BTreeMap::<String, String>::new();
    let _ = Pattern(any::<Pattern>().0).0.is_match("");
    let _: Vec<Listener> = assume_listeners(any::<&[&[String]]>().iter().copied(), settings);
    let _: NativeTags = NativeTags::of("", any::<&[RouteSpec]>().iter(), any(), settings);
    let _: Option<&u8> = any::<&InlineFilter>().running(|| 0_u8);
    let _: Result<Split, String> = Split::new([(String::new(), 1.0)], any::<&Colors>());
    let _: [Problem; 2] = [Problem::new("", ""), Problem::new("", String::new())];
    let _: Rollout = rollout.moved(Phase::Ended, "", 0_u64);
    let _: Option<&str> = drained.entries().next();
    drained.retain(|entry: &str| entry.is_empty());
}

#[derive(Serialize, Deserialize)]
struct Stored;

impl Record for Stored {
    const FORMAT: u32 = 1;
}

#[expect(dead_code, reason = "it only has to compile")]
async fn async_methods(consul: Consul, nomad: Nomad, registry: Registry, store: SharedStore) {
    let edit = |_: &mut PolicyKeys| Ok::<(), String>(());
    let _: Result<PolicyKeys, WriteError> = consul.update_policy("", edit).await;
    let _: Result<PolicyKeys, WriteError> = nomad.update_policy("", edit).await;
    let _: Result<PolicyKeys, WriteError> = any::<&LocalPolicy>().update_policy("", edit).await;
    let registration: SelfRegistration = consul.register_self("", any::<SocketAddr>()).await;
    let () = registration.deregister().await;

    let _: Result<Option<Deployment>, String> = nomad.deployment("", "").await;
    let _: Result<Option<Deployment>, String> = nomad.deployment_of("").await;
    let _: Result<(), String> = nomad.promote(any::<&Deployment>()).await;
    let _: Result<(), String> = nomad.fail(any::<&Deployment>()).await;

    let _: Result<bool, RegistryError> = registry.put("", "", any::<Registration>()).await;
    let _: Result<Put, RegistryError> = registry.register("", "", any::<Registration>()).await;
    let _: Result<bool, RegistryError> = registry.delete("", "").await;

    let _: Result<Option<(Stored, Version)>, StoreError> = store.get("").await;
    let _: Result<BTreeMap<String, Version>, StoreError> = store.list("").await;
    let _: Result<Option<Version>, StoreError> = store.put("", &Stored, Version::ABSENT).await;
    let _: Result<bool, StoreError> = store.delete("", Version::ABSENT).await;
    let _: Result<Option<Lock>, StoreError> = store.try_lock("").await;
    let () = any::<&Lock>().lost().await;
    let () = any::<Lock>().release().await;

    let _: Changes = any::<&Feed>().changes().await;
    let () = any::<&mut FileWatch>().changed().await;
    let () = any::<&Usage>().marked().await;
    let _: Result<(), String> = any::<&Prober>()
        .probe(any::<&Address>(), any::<&Check>())
        .await;
}
