//! Parses and validates what users write for tagway: the config file, tags, registrations and
//! traffic policy.
//!
//! Start at [`Config`] for the file and the flags, [`InstanceTags`] for tags, and [`Policy`] for a
//! service's traffic policy. Routes from every origin compile to a [`RouteSpec`].
//!
//! This crate never uses the network. It reads only the config files, Traefik's and Fabio's
//! files, and the PEM, htpasswd and secret files and the error pages that the config or tags name.

mod acme;
mod acme_challenge;
mod acme_dns;
mod acme_eab;
mod address;
mod api;
mod connect;
mod dialect;
mod drained;
mod error_pages;
mod file;
mod filter;
mod foreign;
mod job;
mod limits;
mod locality;
mod log;
mod maintenance;
mod mask;
mod networks;
mod path;
mod pem;
mod placeholder;
mod policy;
mod pool;
mod problem;
mod registration;
mod rollout;
mod route;
mod server_url;
mod settings;
mod srv;
mod tags;
mod text;
mod tls;
mod token;
mod vault;

pub use acme::AcmeSettings;
pub use acme_challenge::AcmeChallenge;
pub use acme_dns::{AcmeDns, DnsProvider, Rfc2136, TsigKey};
pub use acme_eab::ExternalAccount;
pub use address::Address;
pub use api::ApiSettings;
pub use connect::ConnectSelector;
pub use dialect::EntryPoint;
pub use dialect::FileRoutes;
pub use dialect::{
    AddedInstance, CheckStatus, CheckedTags, Context, Definitions, Dialect, FabioCommands,
    FabioKeys, FabioSettings, NativeTags, Note, Receipt, TagBudget, TraefikSettings,
    assume_listeners, check_tags,
};
pub use drained::Drained;
pub use error_pages::ErrorPages;
pub use file::schema::json_schema;
pub use file::{ConfigError, InputFiles};
pub use filter::client_cert::ClientCertFilter;
pub use filter::{
    AuthService, ChainFilter, ClientKey, CompressFilter, CorsLists, EncodedCharactersFilter,
    ErrorsFilter, FileVersion, FilterDefinition, FilterRef, FilterSpec, ForwardAuthFilter,
    GrpcWebFilter, HeaderEdits, Htpasswd, InlineFilter, Login, PathEdit, Pattern, Rate,
    UrlRedirect, UsersFile, UsersFiles,
};
pub use foreign::Finding;
pub use job::{JobReport, check_job};
pub use limits::{Limits, UpstreamSettings};
pub use locality::Locality;
pub use log::{AccessLogFormat, LogFormat, LogSettings};
pub use maintenance::Maintenance;
pub use mask::mask;
pub use networks::Networks;
pub use path::{BadPath, normalize_path, strip_path_prefix, upper_case_escapes};
pub use pem::{CertificateFile, KeyFile};
pub use placeholder::check_expanded;
pub use policy::{Policy, Split};
pub use pool::{Colors, Percent, PoolName, PoolRef, Role};
pub use problem::Problem;
pub use registration::{Check, Probe, Registration, check_name};
pub use rollout::{Evidence, Phase, Rollout, RolloutPlan, Tolerance};
pub use route::BuiltIn;
pub use route::{
    Action, Condition, Forwarding, HealthRule, HostPattern, MAX_PATH_SEGMENTS, Matcher, Protocol,
    ProxyProtocol, Ranked, RouteSpec, RouterFacts, Rule, Sharing, Text, Weight,
};
pub use route::{HealthCheck, ServersTransport, ServiceMirror};
pub use settings::{
    ClashRule, Config, ConfigRoute, Listener, Overrides, RoutingSettings, Secret, StartupSettings,
    Switch, TrafficSettings, Vocabulary,
};
pub use srv::SrvService;
pub use tags::{InstanceTags, Sticky, TAG_PREFIX, TagError};
pub use text::{closest, parse_duration};
pub use tls::{
    ClientAuth, ClientPolicy, ListedCertificate, PemSource, RequiredTls, TlsOptions, TlsSettings,
    TlsVersion,
};
pub use token::NamedToken;
pub use vault::{VaultAccess, VaultAuth, VaultSettings};
