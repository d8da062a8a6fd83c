//! Steers each QUIC packet to the process that owns its connection.
//!
//! Two processes serve one port during `--upgrade`, when both read the same socket, and with
//! `--reuse-port`, when the kernel spreads the clients anew each time that a socket joins or
//! leaves. Either way, a process reads packets of connections whose keys it does not have.
//!
//! So every connection ID begins with the [`Mark`] of the process that issued it. A
//! [`SteeringSocket`] keeps the packets with its own mark, and forwards the others over a local
//! link to their owner, which replies from its own socket. A packet that arrives over a link is
//! never forwarded again. A process that is alone pays for one comparison on each packet.

mod link;
mod mark;
mod message;
mod siblings;

use std::fmt;
use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, ConnectionIdGenerator, Runtime, TokioRuntime, UdpPoller};
use tokio::sync::mpsc;

use crate::transport::Signal;
use mark::{Mark, MarkedIds, Recipient};
use message::Datagram;
use siblings::Siblings;

/// How many forwarded datagrams may wait for the endpoint. Beyond that, the sender drops them.
const INBOX_CAPACITY: usize = 256;

/// A UDP socket that gives its endpoint only the packets of this process, wherever they arrived.
pub struct SteeringSocket {
    socket: Arc<dyn AsyncUdpSocket>,
    mark: Mark,
    siblings: Arc<Siblings>,
    inbox: Mutex<mpsc::Receiver<Datagram>>,
}

impl SteeringSocket {
    /// Links this process with the others on the socket's address, and blocks until they have
    /// answered. Once `goaway` fires, new connections are left to them. Needs a Tokio context.
    pub fn new(socket: UdpSocket, goaway: Arc<Signal>) -> io::Result<Self> {
        let mark = Mark::random();
        let (sender, inbox) = mpsc::channel(INBOX_CAPACITY);
        let siblings = Siblings::join(&socket, mark, sender)?;
        let leaving = siblings.clone();
        tokio::spawn(async move {
            goaway.fired().await;
            leaving.announce_draining().await;
        });
        Ok(Self {
            socket: TokioRuntime.wrap_udp_socket(socket)?,
            mark,
            siblings,
            inbox: Mutex::new(inbox),
        })
    }

    /// Returns the source of connection IDs that the socket's endpoint must use.
    pub fn connection_ids(&self) -> impl Fn() -> Box<dyn ConnectionIdGenerator> + use<> {
        let mark = self.mark;
        move || -> Box<dyn ConnectionIdGenerator> { Box::new(MarkedIds::new(mark)) }
    }

    /// Moves forwarded datagrams into the first buffers, and returns their number. Half of the
    /// buffers stay free, so that a busy link cannot starve the socket.
    fn receive_forwarded(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> usize {
        let mut inbox = self.inbox.lock();
        let mut count = 0;
        while count < buffers.len() / 2 {
            let Poll::Ready(Some(datagram)) = inbox.poll_recv(cx) else {
                break;
            };
            // The socket, too, cuts a datagram that is longer than the buffer.
            let len = datagram.payload.len().min(buffers[count].len());
            buffers[count][..len].copy_from_slice(&datagram.payload[..len]);
            metas[count] = RecvMeta {
                len,
                stride: len,
                ..datagram.meta
            };
            count += 1;
        }
        count
    }

    /// Forwards the datagram if it is another process's. Returns true if it is for this one.
    fn steer(&self, datagram: &[u8], meta: &RecvMeta) -> bool {
        let Some(recipient) = Recipient::of(datagram) else {
            return false;
        };
        if recipient.mark == Some(self.mark) {
            return true;
        }
        if let Some(link) = self.siblings.link_for(recipient) {
            link.forward(datagram, meta);
            return false;
        }
        // Any other packet is noise, or its process has exited. A stateless reset would not help
        // the client, since only that process had the key for it.
        recipient.is_handshake
    }
}

/// Removes the datagrams that `keep` rejects from a buffer, which holds several if the kernel has
/// coalesced them. Only the last one can be shorter than the stride, so the stride still holds.
fn retain_datagrams(buffer: &mut [u8], meta: &mut RecvMeta, keep: impl Fn(&[u8]) -> bool) {
    let mut kept = 0;
    for start in (0..meta.len).step_by(meta.stride.max(1)) {
        let end = meta.len.min(start + meta.stride);
        if !keep(&buffer[start..end]) {
            continue;
        }
        if kept != start {
            buffer.copy_within(start..end, kept);
        }
        kept += end - start;
    }
    meta.len = kept;
}

impl AsyncUdpSocket for SteeringSocket {
    fn poll_recv(
        &self,
        cx: &mut Context<'_>,
        buffers: &mut [IoSliceMut<'_>],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let forwarded = self.receive_forwarded(cx, buffers, metas);
        let (buffers, metas) = (&mut buffers[forwarded..], &mut metas[forwarded..]);
        let received = match self.socket.poll_recv(cx, buffers, metas) {
            Poll::Ready(received) => received?,
            Poll::Pending if forwarded == 0 => return Poll::Pending,
            Poll::Pending => 0,
        };
        for (buffer, meta) in buffers.iter_mut().zip(metas).take(received) {
            let arrival = *meta;
            retain_datagrams(buffer, meta, |datagram| self.steer(datagram, &arrival));
        }
        Poll::Ready(Ok(forwarded + received))
    }

    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        self.socket.clone().create_io_poller()
    }

    fn try_send(&self, transmit: &Transmit<'_>) -> io::Result<()> {
        self.socket.try_send(transmit)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    fn max_transmit_segments(&self) -> usize {
        self.socket.max_transmit_segments()
    }

    fn max_receive_segments(&self) -> usize {
        self.socket.max_receive_segments()
    }

    fn may_fragment(&self) -> bool {
        self.socket.may_fragment()
    }
}

impl fmt::Debug for SteeringSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SteeringSocket").field(&self.socket).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_coalesced_buffer_keeps_only_our_datagrams() {
        let cases = [
            ("aaabbbcc", "aaabbbcc"),
            ("XXXbbbcc", "bbbcc"),
            ("aaaXXXcc", "aaacc"),
            ("aaabbbXX", "aaabbb"),
            ("XXXXXX", ""),
            ("", ""),
        ];
        for (received, kept) in cases {
            let mut buffer = received.as_bytes().to_vec();
            let mut meta = RecvMeta {
                len: buffer.len(),
                stride: buffer.len().min(3),
                ..RecvMeta::default()
            };
            retain_datagrams(&mut buffer, &mut meta, |datagram| datagram[0] != b'X');
            assert_eq!(&buffer[..meta.len], kept.as_bytes());
        }
    }
}
