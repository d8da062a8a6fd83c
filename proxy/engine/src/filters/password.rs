//! Checks a password against a hash from an htpasswd file.
//!
//! The supported formats are bcrypt, Apache's MD5 (`$apr1$`) and SHA-1 (`{SHA}`).

use base64::prelude::{BASE64_STANDARD, Engine};
use md5::{Digest, Md5};
use sha1::Sha1;
use subtle::ConstantTimeEq;

const APR1: &str = "$apr1$";
const APR1_ROUNDS: usize = 1000;
const CRYPT_DIGITS: &[u8] = b"./0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// Whether `password` matches `hash`. This is slow by design. No password matches a malformed hash.
pub fn matches(password: &str, hash: &str) -> bool {
    let same = |found: String, wanted: &str| found.as_bytes().ct_eq(wanted.as_bytes()).into();
    if let Some(wanted) = hash.strip_prefix("{SHA}") {
        same(BASE64_STANDARD.encode(Sha1::digest(password)), wanted)
    } else if let Some((salt, wanted)) = hash
        .strip_prefix(APR1)
        .and_then(|rest| rest.split_once('$'))
    {
        same(apr1(password.as_bytes(), salt.as_bytes()), wanted)
    } else {
        bcrypt::verify(password, hash).unwrap_or(false)
    }
}

fn md5(parts: &[&[u8]]) -> [u8; 16] {
    Md5::digest(parts.concat()).into()
}

/// MD5-crypt under Apache's prefix.
fn apr1(password: &[u8], salt: &[u8]) -> String {
    let filler = md5(&[password, salt, password]);
    let mut seed = [password, APR1.as_bytes(), salt].concat();
    seed.extend(filler.iter().cycle().take(password.len()));
    let bits = (0..usize::BITS).map(|shift| password.len() >> shift);
    let bits = bits.take_while(|rest| *rest > 0);
    seed.extend(bits.map(|rest| if rest % 2 == 1 { 0 } else { password[0] }));

    let digest = (0..APR1_ROUNDS).fold(md5(&[&seed]), |last, round| {
        let skip_every = |nth, part| if round % nth == 0 { &[][..] } else { part };
        let (salt, middle) = (skip_every(3, salt), skip_every(7, password));
        match round % 2 {
            0 => md5(&[&last, salt, middle, password]),
            _ => md5(&[password, salt, middle, &last]),
        }
    });
    // Read the shuffled bytes as one little-endian number, and write it six bits at a time.
    let order = [12, 6, 0, 13, 7, 1, 14, 8, 2, 15, 9, 3, 5, 10, 4, 11];
    let number = u128::from_le_bytes(order.map(|index| digest[index]));
    let digit = |shift| char::from(CRYPT_DIGITS[(number >> shift) as usize % 64]);
    (0..u128::BITS).step_by(6).map(digit).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From `openssl passwd -apr1` and `openssl sha1`.
    const KNOWN: [(&str, &str); 4] = [
        ("right", "$apr1$abcdefgh$tPMe7lknrFZeX55XJF00t0"),
        ("", "$apr1$x$tMwYqBfQwi3FYAr0aJc8M/"),
        (
            "a pässword of more than sixteen bytes",
            "$apr1$1./Z$AJaaU8CSeRJye01gbn7EN/",
        ),
        ("right", "{SHA}0nofEXcSAJSXFLGvmfBIpBb11vQ="),
    ];

    #[test]
    fn hashes_agree_with_openssl() {
        for (password, hash) in KNOWN {
            assert!(matches(password, hash), "{hash}");
            assert!(!matches("wrong", hash), "{hash}");
        }
    }

    #[test]
    fn a_damaged_hash_matches_nothing() {
        let bcrypt = bcrypt::hash("right", 4).unwrap();
        for (password, hash) in KNOWN.into_iter().chain([("right", &*bcrypt)]) {
            for cut in 0..hash.len() - 1 {
                let (start, end) = (&hash[..cut], &hash[cut + 2..]);
                assert!(!matches(password, start));
                assert!(!matches(password, &format!("{start}é{end}")));
            }
        }
    }
}
