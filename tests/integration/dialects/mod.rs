//! Other proxies' tags.

mod fabio;
