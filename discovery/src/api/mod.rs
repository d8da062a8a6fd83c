//! The parts that the clients of Consul's, Nomad's and Vault's HTTP APIs share: the address, TLS
//! and credentials, errors, the parsing of responses, backoff and rate limits.

mod address;
pub(crate) mod backoff;
mod credentials;
mod environment;
mod error;
mod product;
mod response;
mod simulation;
mod tls;

pub(crate) use self::address::{ApiAddress, TlsOptions};
pub(crate) use self::credentials::Credentials;
pub use self::environment::SettingError;
pub(crate) use self::environment::{Environment, invalid_setting, non_blank};
pub(crate) use self::error::{ApiError, excerpt, root_cause};
pub(crate) use self::product::Product;
pub(crate) use self::response::{blocking_index, or_default, parse_json};
pub use self::simulation::ServerModel;
