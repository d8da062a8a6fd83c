//! Gathers small writes to a client into one system call, and holds no buffer in between.
//!
//! What is gathered leaves at the latest when the stream is next read. Both paths read it while they
//! wait for more of a response, to see whether the client has left, so nothing is held back for long.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};
use std::{fmt, iter};

use async_trait::async_trait;
use pingora_core::protocols::raw_connect::ProxyDigest;
use pingora_core::protocols::tls::SslDigest;
use pingora_core::protocols::{
    GetProxyDigest, GetSocketDigest, GetTimingDigest, Peek, Shutdown, SocketDigest, Ssl, Stream,
    TimingDigest, UniqueID, UniqueIDType,
};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

/// One TLS record. Copying more costs more than it saves.
const CAPACITY: usize = 16 << 10;
/// Most heads and small bodies fit, and need no second allocation.
const FIRST_ROOM: usize = 2 << 10;

pub struct Cork {
    /// Only `into_inner` takes it.
    inner: Option<Stream>,
    gathered: Vec<u8>,
    /// Something was written since the last flush that went through.
    unflushed: bool,
    /// Makes a flush wait for the next read. Atomic, as Pingora lends a session's stream only by `&`.
    holding: AtomicBool,
    /// Tells HTTP/2's loop of `unflushed`, as the connection keeps its stream to itself.
    of_http2: Option<Arc<AtomicBool>>,
    /// The peer is not taking what was written, so waiting would gather nothing more.
    blocked: bool,
}

impl Cork {
    /// It flushes when asked to, unless it is told to [`hold`](Self::hold).
    pub fn new(inner: Stream) -> Self {
        Self {
            inner: Some(inner),
            gathered: Vec::new(),
            unflushed: false,
            holding: AtomicBool::new(false),
            of_http2: None,
            blocked: false,
        }
    }

    /// HTTP/2 flushes after each frame of data. This sends those of one turn together.
    /// `unflushed` says whether any has yet to reach the kernel.
    pub fn for_http2(inner: Stream, unflushed: Arc<AtomicBool>) -> Self {
        let mut cork = Self::new(inner);
        cork.of_http2 = Some(unflushed);
        cork.hold(true);
        cork
    }

    pub fn of(stream: &Stream) -> Option<&Self> {
        stream.as_any().downcast_ref()
    }

    pub fn hold(&self, holding: bool) {
        self.holding.store(holding, Relaxed);
    }

    pub fn has_gathered(&self) -> bool {
        !self.gathered.is_empty()
    }

    /// For a stream that has not been written to.
    pub fn into_inner(mut self) -> Option<Stream> {
        self.inner.take()
    }

    fn inner(&self) -> &Stream {
        self.inner.as_ref().expect("it is taken only with the cork")
    }

    fn parts(&mut self) -> (Pin<&mut Stream>, &mut Vec<u8>) {
        let inner = self.inner.as_mut().expect("it is taken only with the cork");
        (Pin::new(inner), &mut self.gathered)
    }

    fn set_unflushed(&mut self, unflushed: bool) {
        self.unflushed = unflushed;
        if let Some(shared) = &self.of_http2 {
            shared.store(unflushed, Relaxed);
        }
    }

    fn poll_push(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.unflushed {
            return Poll::Ready(Ok(()));
        }
        self.blocked = true;
        let (mut inner, gathered) = self.parts();
        while !gathered.is_empty() {
            match ready!(inner.as_mut().poll_write(context, gathered))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => drop(gathered.drain(..written)),
            }
        }
        *gathered = Vec::new();
        ready!(inner.poll_flush(context))?;
        self.set_unflushed(false);
        self.blocked = false;
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for Cork {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // If this fails, so does the read, or the next flush.
        let _ = self.poll_push(context);
        self.parts().0.poll_read(context, buffer)
    }
}

impl AsyncWrite for Cork {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.set_unflushed(true);
        let length: usize = slices.iter().map(|slice| slice.len()).sum();
        let (mut inner, gathered) = self.parts();
        if gathered.len() + length <= CAPACITY {
            gathered.reserve(length.max(FIRST_ROOM.saturating_sub(gathered.len())));
            (slices.iter()).for_each(|slice| gathered.extend_from_slice(slice));
            return Poll::Ready(Ok(length));
        }
        while !gathered.is_empty() {
            let all: Vec<_> = (iter::once(IoSlice::new(gathered)))
                .chain(slices.iter().copied())
                .collect();
            let written = ready!(inner.as_mut().poll_write_vectored(context, &all))?;
            let of_gathered = written.min(gathered.len());
            gathered.drain(..of_gathered);
            if written == 0 || written > of_gathered {
                return Poll::Ready(Ok(written - of_gathered));
            }
        }
        inner.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !*self.holding.get_mut() || self.blocked {
            return self.poll_push(context);
        }
        // HTTP/2 reads before it writes, and so needs another turn to get to that read.
        if self.of_http2.is_some() && self.unflushed {
            context.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_push(context))?;
        self.parts().0.poll_shutdown(context)
    }
}

/// The client of an instance that broke off still gets what had come.
impl Drop for Cork {
    fn drop(&mut self) {
        let _ = self.poll_push(&mut Context::from_waker(Waker::noop()));
    }
}

/// Without what is gathered, which may hold secrets.
impl fmt::Debug for Cork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cork").finish_non_exhaustive()
    }
}

#[async_trait]
impl Shutdown for Cork {
    async fn shutdown(&mut self) {
        // It fails only if the peer has gone.
        let _ = AsyncWriteExt::shutdown(self).await;
    }
}

impl UniqueID for Cork {
    fn id(&self) -> UniqueIDType {
        self.inner().id()
    }
}

impl Ssl for Cork {
    fn get_ssl_digest(&self) -> Option<Arc<SslDigest>> {
        self.inner().get_ssl_digest()
    }
}

impl GetSocketDigest for Cork {
    fn get_socket_digest(&self) -> Option<Arc<SocketDigest>> {
        self.inner().get_socket_digest()
    }
}

/// Nothing reads the timings, and each session would allocate a copy.
impl GetTimingDigest for Cork {
    fn get_timing_digest(&self) -> Vec<Option<TimingDigest>> {
        Vec::new()
    }
}

impl GetProxyDigest for Cork {
    fn get_proxy_digest(&self) -> Option<Arc<ProxyDigest>> {
        None
    }
}

impl Peek for Cork {}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio::io::{AsyncReadExt, DuplexStream, duplex};

    use super::*;

    /// The far end takes `room` bytes before it must be read.
    fn pair(room: usize) -> (Cork, DuplexStream) {
        let (near, far) = duplex(room);
        (Cork::new(Box::new(near)), far)
    }

    fn arrived(far: &mut DuplexStream) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ = far.read_to_end(&mut bytes).now_or_never();
        bytes
    }

    #[tokio::test]
    async fn small_writes_wait_for_a_flush_and_leave_no_buffer() {
        let (mut cork, mut far) = pair(100);
        cork.write_all(b"head ").await.unwrap();
        cork.write_all(b"body").await.unwrap();
        assert_eq!(arrived(&mut far), b"");
        cork.flush().await.unwrap();
        assert_eq!(arrived(&mut far), b"head body");
        assert_eq!(cork.gathered.capacity(), 0);
    }

    #[tokio::test]
    async fn what_is_held_leaves_with_a_read_or_a_drop() {
        let (mut cork, mut far) = pair(100);
        cork.hold(true);
        cork.write_all(b"first").await.unwrap();
        cork.flush().await.unwrap();
        assert_eq!(arrived(&mut far), b"");
        assert!(cork.read_u8().now_or_never().is_none());
        assert_eq!(arrived(&mut far), b"first");
        cork.write_all(b"last").await.unwrap();
        drop(cork);
        assert_eq!(arrived(&mut far), b"last");
    }

    #[tokio::test]
    async fn http2_is_told_of_bytes_that_the_client_has_no_room_for() {
        let ((near, mut far), unflushed) = (duplex(3), Arc::<AtomicBool>::default());
        let mut cork = Cork::for_http2(Box::new(near), unflushed.clone());
        cork.write_all(b"frame").await.unwrap();
        cork.flush().await.unwrap();
        for (part, is_more) in [("fra", true), ("me", false)] {
            assert!(cork.read_u8().now_or_never().is_none());
            assert_eq!(unflushed.load(Relaxed), is_more);
            assert_eq!(arrived(&mut far), part.as_bytes());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn bytes_arrive_whole_and_in_order_however_little_the_peer_takes(
            writes in prop::collection::vec((0..2 * CAPACITY, any::<bool>(), any::<bool>()), 1..8),
            room in 500..3 * CAPACITY,
        ) {
            let (mut cork, mut far) = pair(room);
            let (mut sent, mut received, mut rng) = (Vec::new(), Vec::new(), fastrand::Rng::with_seed(1));
            let send = async {
                for (length, holding, flushes) in writes {
                    let mut bytes = vec![0; length];
                    rng.fill(&mut bytes);
                    cork.hold(holding);
                    cork.write_all(&bytes).await?;
                    if flushes {
                        cork.flush().await?;
                    }
                    sent.extend(bytes);
                }
                AsyncWriteExt::shutdown(&mut cork).await
            };
            let runtime = tokio::runtime::Builder::new_current_thread().build()?;
            runtime.block_on(async { tokio::try_join!(send, far.read_to_end(&mut received)) })?;
            prop_assert!(sent == received);
        }
    }
}
