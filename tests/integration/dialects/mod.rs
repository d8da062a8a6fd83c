//! Other proxies' tags.

mod differential;
mod fabio;
mod generated;
mod middleware_cases;
mod middlewares;
mod migrate;
mod traefik;
