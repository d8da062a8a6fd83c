//! Validates a request's `Host` header, by the same rules for every HTTP version.
//!
//! Routing depends on the host, so tagway refuses any host that an instance might read differently.

use http::Version;

use crate::{Error, RequestHead, name};

/// Requires one well-formed `Host`. Only HTTP/1.0 may leave it out (RFC 9112, section 3.2).
pub fn host(request: &RequestHead) -> Result<(), Error> {
    let mut hosts = request.headers.get_all(name::HOST);
    match (hosts.next(), hosts.next()) {
        (None, _) if request.version == Version::HTTP_10 => Ok(()),
        (Some(host), None) if is_authority(host) => Ok(()),
        _ => Err(Error::Host),
    }
}

/// Whether `text` is a host with an optional port and no userinfo (RFC 3986, section 3.2.2). Both
/// parts may be empty.
fn is_authority(text: &[u8]) -> bool {
    let after_host = match text.strip_prefix(b"[") {
        Some(literal) => {
            let is_address_byte = |byte: &u8| is_name_byte(byte) || b":%".contains(byte);
            let length = literal.iter().take_while(|it| is_address_byte(it)).count();
            literal[length..].strip_prefix(b"]")
        }
        None => Some(&text[text.iter().take_while(|it| is_name_byte(it)).count()..]),
    };
    match after_host {
        Some([]) => true,
        Some([b':', port @ ..]) => port.iter().all(u8::is_ascii_digit),
        _ => false,
    }
}

/// Whether the byte may appear in a host name. Percent escapes may not, because a server that
/// decoded them would see a different host than routing did.
fn is_name_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-') || b"_~!$&'()*+,;=".contains(byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_a_name_or_an_address_and_perhaps_a_port() {
        for good in [
            "",
            "a",
            "A_b.test.:80",
            "a:",
            "[::1]",
            "[fe80::1%25eth0]:80",
        ] {
            assert!(is_authority(good.as_bytes()), "{good}");
        }
        for bad in [
            "u@a", "a/b", "a b", "a:b", "a:1:2", "::1", "[::1", "[::1]a", "%61", "é",
        ] {
            assert!(!is_authority(bad.as_bytes()), "{bad}");
        }
    }
}
