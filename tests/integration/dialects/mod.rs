//! Other proxies' tags.

mod differential;
mod fabio;
mod generated;
mod guards;
mod middleware_cases;
mod middlewares;
mod migrate;
mod traefik;
