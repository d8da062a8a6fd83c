//! Header names.
//!
//! Each name that tagway acts on is a constant here, and gets a numeric ID when it is parsed.
//! Looking such a header up then compares no text.

use http::HeaderName;

/// A header's name, in the letter case in which it was written. Comparisons ignore that case.
#[derive(Debug, Clone, Copy)]
pub struct Name<'a> {
    pub(crate) text: &'a [u8],
    pub(crate) id: Id,
}

macro_rules! well_known {
    ($($constant:ident = $text:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms, reason = "named after the constants")]
        pub(crate) enum Id {
            Other,
            $($constant,)*
        }

        $(pub const $constant: Name<'static> = Name { text: $text.as_bytes(), id: Id::$constant };)*

        impl Id {
            fn of(text: &[u8]) -> Self {
                $(if text.len() == $text.len() && text.eq_ignore_ascii_case($text.as_bytes()) {
                    return Self::$constant;
                })*
                Self::Other
            }
        }
    };
}

well_known! {
    ACCEPT = "Accept",
    AUTHORIZATION = "Authorization",
    CONNECTION = "Connection",
    CONTENT_LENGTH = "Content-Length",
    CONTENT_TYPE = "Content-Type",
    COOKIE = "Cookie",
    DATE = "Date",
    EXPECT = "Expect",
    FORWARDED = "Forwarded",
    HOST = "Host",
    HTTP2_SETTINGS = "HTTP2-Settings",
    KEEP_ALIVE = "Keep-Alive",
    PROXY_AUTHENTICATE = "Proxy-Authenticate",
    PROXY_AUTHORIZATION = "Proxy-Authorization",
    PROXY_CONNECTION = "Proxy-Connection",
    TAGWAY_POOL = "Tagway-Pool",
    TE = "TE",
    TRAILER = "Trailer",
    TRANSFER_ENCODING = "Transfer-Encoding",
    UPGRADE = "Upgrade",
    VIA = "Via",
    X_FORWARDED_FOR = "X-Forwarded-For",
    X_FORWARDED_HOST = "X-Forwarded-Host",
    X_FORWARDED_PORT = "X-Forwarded-Port",
    X_FORWARDED_PROTO = "X-Forwarded-Proto",
    X_REAL_IP = "X-Real-Ip",
    X_REQUEST_ID = "X-Request-Id",
}

impl Id {
    /// This name's bit in a set of names. All names that are not well known share one bit.
    pub(crate) const fn bit(self) -> u32 {
        1 << self as u32
    }
}

/// The headers that concern one connection only (RFC 9110, section 7.6.1).
pub(crate) const HOP_BY_HOP: u32 = Id::CONNECTION.bit()
    | Id::HTTP2_SETTINGS.bit()
    | Id::KEEP_ALIVE.bit()
    | Id::PROXY_AUTHENTICATE.bit()
    | Id::PROXY_AUTHORIZATION.bit()
    | Id::PROXY_CONNECTION.bit()
    | Id::TE.bit()
    | Id::TRANSFER_ENCODING.bit()
    | Id::UPGRADE.bit();

impl<'a> Name<'a> {
    /// The caller must have checked `text`, or must use the name only for lookups.
    pub(crate) fn new(text: &'a [u8]) -> Self {
        let id = Id::of(text);
        Self { text, id }
    }

    pub fn as_bytes(self) -> &'a [u8] {
        self.text
    }

    pub fn is_hop_by_hop(self) -> bool {
        self.id.bit() & HOP_BY_HOP != 0
    }

    /// Whether the name is one of this module's constants.
    pub fn is_well_known(self) -> bool {
        self.id != Id::Other
    }

    /// Whether a CGI-style server treats the two names as one, as it does `X_User` and `X-User`.
    pub fn is_cgi_alias_of(self, other: Name<'_>) -> bool {
        let fold = |byte: &u8| match byte {
            b'_' => b'-',
            _ => byte.to_ascii_lowercase(),
        };
        self.text.iter().map(fold).eq(other.text.iter().map(fold))
    }
}

impl PartialEq for Name<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id && (self.is_well_known() || self.text.eq_ignore_ascii_case(other.text))
    }
}

impl<'a> From<&'a HeaderName> for Name<'a> {
    fn from(name: &'a HeaderName) -> Self {
        Self::new(name.as_ref())
    }
}

/// Converts only literals, so that no outside text becomes a name unchecked.
impl From<&'static str> for Name<'static> {
    fn from(name: &'static str) -> Self {
        debug_assert!(is_token(name.as_bytes()));
        Self::new(name.as_bytes())
    }
}

/// Whether `text` is a token (RFC 9110, section 5.6.2).
pub(crate) fn is_token(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().copied().all(is_token_byte)
}

pub(crate) fn is_token_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'-' || b"!#$%&'*+.^_`|~".contains(&byte)
}
