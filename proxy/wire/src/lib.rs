//! HTTP messages for every version, and HTTP/1's framing, as pure functions: no sockets and no clock.
//!
//! **This crate is internal to tagway.** Its items change without notice.
//!
//! A message is always decoded and encoded again, so no framing of one peer reaches the other. The
//! types hold only what is safe to write: no name, value or target in them can end its line.

mod error;
pub mod h1;
pub mod h2;
mod head;
mod headers;
pub mod name;
pub mod validate;

pub use error::Error;
pub use head::{BodyLength, Frame, RequestHead, ResponseHead};
pub use headers::{Headers, MAX_HEADERS};
pub use name::Name;
