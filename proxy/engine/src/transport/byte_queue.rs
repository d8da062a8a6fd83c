//! A queue of bytes for output and for replay.
//!
//! Small pieces are copied together, and large ones are kept by reference and sent with a vectored
//! write.

use std::collections::VecDeque;
use std::io::IoSlice;

use bytes::{Buf, Bytes, BytesMut};

/// Up to this size a copy costs less than a vectored write. It also frees the buffer that the piece
/// was read into, which may be far larger.
const MAX_COPIED_SIZE: usize = 4 << 10;

/// A first-in, first-out queue of bytes. An empty queue holds no memory.
#[derive(Debug, Default, Clone)]
pub struct ByteQueue {
    pieces: VecDeque<Bytes>,
    bytes_in_pieces: usize,
    /// The bytes after `pieces`. Small pieces are copied here.
    tail: BytesMut,
}

impl ByteQueue {
    pub fn len(&self) -> usize {
        self.bytes_in_pieces + self.tail.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The end of the queue, to write to.
    pub fn tail(&mut self) -> &mut BytesMut {
        &mut self.tail
    }

    pub fn push(&mut self, piece: Bytes) {
        if piece.len() <= MAX_COPIED_SIZE {
            return self.tail.extend_from_slice(&piece);
        }
        if !self.tail.is_empty() {
            self.bytes_in_pieces += self.tail.len();
            self.pieces.push_back(self.tail.split().freeze());
        }
        self.bytes_in_pieces += piece.len();
        self.pieces.push_back(piece);
    }

    /// Takes the first piece, or its first `limit` bytes.
    pub fn pop(&mut self, limit: usize) -> Bytes {
        let Some(first) = self.pieces.front_mut() else {
            if self.tail.len() <= limit {
                return std::mem::take(&mut self.tail).freeze();
            }
            return self.tail.split_to(limit).freeze();
        };
        let taken = first.split_to(limit.min(first.len()));
        if first.is_empty() {
            self.pieces.pop_front();
        }
        self.bytes_in_pieces -= taken.len();
        taken
    }
}

impl Buf for ByteQueue {
    fn remaining(&self) -> usize {
        self.len()
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&self.tail, |first| first)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        let pieces = self.pieces.iter().map(|piece| &piece[..]);
        let chunks = pieces.chain([&self.tail[..]]).filter(|it| !it.is_empty());
        let mut filled = 0;
        for (slice, chunk) in slices.iter_mut().zip(chunks) {
            *slice = IoSlice::new(chunk);
            filled += 1;
        }
        filled
    }

    fn advance(&mut self, mut count: usize) {
        if count == self.len() {
            *self = Self::default();
            return;
        }
        while count > 0 && !self.pieces.is_empty() {
            count -= self.pop(count).len();
        }
        self.tail.advance(count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_leave_in_order_however_they_are_pushed_and_taken() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, mut expected) = (ByteQueue::default(), Vec::new());
        for _ in 0..500 {
            let mut piece = vec![0; rng.usize(..2 * MAX_COPIED_SIZE)];
            rng.fill(&mut piece);
            expected.extend_from_slice(&piece);
            queue.push(piece.into());
            let count = rng.usize(..=queue.len().min(2 * MAX_COPIED_SIZE));
            let taken = if rng.bool() {
                queue.pop(count)
            } else {
                queue.copy_to_bytes(count)
            };
            assert!(expected.drain(..taken.len()).eq(taken));
            assert_eq!(queue.len(), expected.len());
        }
        queue.advance(queue.len());
        assert_eq!((queue.tail.capacity(), queue.pieces.capacity()), (0, 0));
    }
}
