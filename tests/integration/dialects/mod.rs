//! Other proxies' tags.

mod differential;
mod fabio;
mod generated;
mod migrate;
