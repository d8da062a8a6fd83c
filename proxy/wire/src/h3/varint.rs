//! QUIC's variable-length integers (RFC 9000, section 16).

use bytes::{BufMut, BytesMut};

/// Takes an integer from the front of `input`. Returns `None` if it is incomplete.
pub fn take_varint(input: &mut &[u8]) -> Option<u64> {
    let length = 1_usize << (*input.first()? >> 6);
    let (bytes, rest) = input.split_at_checked(length)?;
    *input = rest;
    let first = u64::from(bytes[0] & 0x3f);
    let append = |value: u64, byte: &u8| (value << 8) | u64::from(*byte);
    Some(bytes[1..].iter().fold(first, append))
}

pub(super) fn put_varint(value: u64, out: &mut BytesMut) {
    match value {
        0..0x40 => out.put_u8(value as u8),
        0x40..0x4000 => out.put_u16(0x4000 | value as u16),
        0x4000..0x4000_0000 => out.put_u32(0x8000_0000 | value as u32),
        _ => out.put_u64(0xc000_0000_0000_0000 | value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_of_the_rfc_are_read_and_written() {
        for (bytes, value) in [
            (&b"\x25"[..], 37),
            (b"\x7b\xbd", 15_293),
            (b"\x9d\x7f\x3e\x7d", 494_878_333),
            (b"\xc2\x19\x7c\x5e\xff\x14\xe8\x8c", 151_288_809_941_952_652),
        ] {
            assert_eq!(take_varint(&mut &bytes[..]), Some(value));
            assert_eq!(take_varint(&mut &bytes[..bytes.len() - 1]), None);
            let mut written = BytesMut::new();
            put_varint(value, &mut written);
            assert_eq!(&written[..], bytes);
        }
    }
}
