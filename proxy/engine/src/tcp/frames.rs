//! Follows the frames in one direction of a WebSocket (RFC 6455, section 5.2), and makes close
//! frames.
//!
//! Only headers are read, and payloads are skipped by their length. Nothing is validated: that is
//! left to the two peers.

const MAX_HEADER_LEN: usize = 14;
const FINAL: u8 = 0x80;
const OPCODE: u8 = 0x0f;
const CLOSE: u8 = 0x08;
const MASKED: u8 = 0x80;
const MASK_LEN: usize = 4;
/// The close code for a server that goes down. Unlike 1012, it is known to every client.
const GOING_AWAY: [u8; 2] = 1001_u16.to_be_bytes();

/// The position in a stream of frames.
#[derive(Default)]
pub struct Frames {
    /// The part of a header that has arrived so far.
    header: [u8; MAX_HEADER_LEN],
    header_len: usize,
    payload_left: u64,
    has_close_frame: bool,
}

impl Frames {
    /// Moves past all of `bytes`.
    pub fn follow(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            bytes = &bytes[self.step(bytes)..];
        }
    }

    /// Moves to the end of the current frame, and returns how many of `bytes` belong to that frame.
    pub fn finish_frame(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        while taken < bytes.len() && !self.is_at_boundary() {
            taken += self.step(&bytes[taken..]);
        }
        taken
    }

    /// Whether a control frame may follow. It may do so between the fragments of a message too.
    pub fn is_at_boundary(&self) -> bool {
        self.header_len == 0 && self.payload_left == 0
    }

    /// Whether a whole close frame has passed.
    pub fn has_closed(&self) -> bool {
        self.has_close_frame && self.is_at_boundary()
    }

    /// Takes one byte of a header, or all of a payload that `bytes` holds. Returns the count.
    fn step(&mut self, bytes: &[u8]) -> usize {
        if self.payload_left > 0 {
            let skipped = self.payload_left.min(bytes.len() as u64);
            self.payload_left -= skipped;
            return skipped as usize;
        }
        self.header[self.header_len] = bytes[0];
        self.header_len += 1;
        if let Some(length) = payload_len(&self.header[..self.header_len]) {
            self.has_close_frame |= self.header[0] & OPCODE == CLOSE;
            self.header_len = 0;
            self.payload_left = length;
        }
        1
    }
}

/// Returns `None` while the header is incomplete.
fn payload_len(header: &[u8]) -> Option<u64> {
    let [_, second, rest @ ..] = header else {
        return None;
    };
    let mask_len = if second & MASKED == 0 { 0 } else { MASK_LEN };
    let extended = &rest[..rest.len().checked_sub(mask_len)?];
    match second & !MASKED {
        126 => Some(u16::from_be_bytes(extended.try_into().ok()?).into()),
        127 => Some(u64::from_be_bytes(extended.try_into().ok()?)),
        length => Some(length.into()),
    }
}

/// The close frame for a client.
pub fn close_frame() -> Vec<u8> {
    vec![FINAL | CLOSE, 2, GOING_AWAY[0], GOING_AWAY[1]]
}

/// The close frame for a server, which accepts only masked frames. The mask need not be secret,
/// since no client chooses this payload.
pub fn masked_close_frame() -> Vec<u8> {
    let mask = fastrand::u32(..).to_be_bytes();
    let code = [GOING_AWAY[0] ^ mask[0], GOING_AWAY[1] ^ mask[1]];
    [&[FINAL | CLOSE, MASKED | 2][..], &mask, &code].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A binary frame whose mask and payload look like the start of a close frame.
    fn frame(length: usize, is_masked: bool) -> Vec<u8> {
        let mut frame = match length {
            0..126 => vec![0x02, length as u8],
            126..65536 => [&[0x02, 126][..], &(length as u16).to_be_bytes()].concat(),
            _ => [&[0x02, 127][..], &(length as u64).to_be_bytes()].concat(),
        };
        if is_masked {
            frame[1] |= MASKED;
            frame.extend([FINAL | CLOSE; MASK_LEN]);
        }
        frame.resize(frame.len() + length, FINAL | CLOSE);
        frame
    }

    #[test]
    fn the_end_of_a_frame_is_found_wherever_the_reads_split_it() {
        let mut frames = Frames::default();
        for length in [0, 1, 125, 126, 65535, 65536] {
            for frame in [frame(length, false), frame(length, true)] {
                let stream = frame.repeat(3);
                for split in (1..frame.len()).take(20) {
                    frames.follow(&stream[..frame.len() + split]);
                    assert!(!frames.is_at_boundary());
                    let rest = frames.finish_frame(&stream[frame.len() + split..]);
                    assert_eq!(split + rest, frame.len());
                    assert!(frames.is_at_boundary() && !frames.has_closed());
                }
            }
        }
    }

    #[test]
    fn a_close_frame_counts_once_it_is_whole() {
        for close in [close_frame(), masked_close_frame()] {
            let mut frames = Frames::default();
            for byte in close {
                assert!(!frames.has_closed());
                frames.follow(&[byte]);
            }
            assert!(frames.has_closed());
        }
    }
}
