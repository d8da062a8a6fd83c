//! Tests the tags of other proxies: Fabio and Traefik.

mod compare;
mod differential;
mod errors;
mod fabio;
mod fabio_properties;
mod file_services;
mod generated;
mod guards;
mod middleware_cases;
mod middlewares;
mod migrate;
mod setups;
mod tcp_rules;
mod traefik;
