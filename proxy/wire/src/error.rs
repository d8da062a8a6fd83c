//! The reasons for which a message is refused.
//!
//! The engine sends the description to the client in its local reply.

/// A protocol error. No variant quotes the message, which may hold secrets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.describe())]
pub enum Error {
    NotHttp,
    StartLine,
    Version,
    Target,
    Host,
    Header,
    HeadTooLarge,
    TooManyHeaders,
    ContentLength,
    AmbiguousFraming,
    UnknownCoding,
    Chunk,
    /// The connection ended within a message.
    Truncated,
    /// A body was longer or shorter than its head said.
    WrongLength,
}

impl Error {
    pub fn describe(self) -> &'static str {
        match self {
            Self::NotHttp => "this port speaks plain HTTP",
            Self::StartLine => "the first line is malformed",
            Self::Version => "the HTTP version is not supported",
            Self::Target => "the path is malformed",
            Self::Host => "the host is missing or malformed",
            Self::Header => "a header is malformed",
            Self::HeadTooLarge => "the headers are too large",
            Self::TooManyHeaders => "there are too many headers",
            Self::ContentLength => "Content-Length is malformed",
            Self::AmbiguousFraming => "the end of the body can be read in two ways",
            Self::UnknownCoding => "the only transfer coding known is chunked",
            Self::Chunk => "a chunk of the body is malformed",
            Self::Truncated => "the connection ended within the message",
            Self::WrongLength => "the body does not have its stated length",
        }
    }
}
