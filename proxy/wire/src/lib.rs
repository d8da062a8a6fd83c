//! HTTP messages for every version, and HTTP/1 parsing and encoding, with no sockets and no clock.
//!
//! **This crate is internal to tagway.** Its items change without notice.
//!
//! A message is a [`RequestHead`] or a [`ResponseHead`], followed by [`Frame`]s. [`h1`] reads and
//! writes messages as bytes, and [`h2`] converts them to and from the `h2` crate's types. [`h3`]
//! has what HTTP/3 needs beyond that.
//!
//! Every message is decoded and encoded again, so one peer's framing never reaches the other, which
//! prevents request smuggling. The types hold only what is safe to write: no name, value or target
//! can contain a line break.

mod error;
pub mod h1;
pub mod h2;
pub mod h3;
mod head;
mod headers;
pub mod name;
pub mod validate;

pub use error::Error;
pub use head::{BodyLength, Frame, RequestHead, ResponseHead};
pub use headers::{Headers, MAX_HEADERS};
pub use name::Name;
