//! Reads a request's head under a deadline and a size limit, which Pingora's reader lacks.
//! Only its end is looked for here: parsing is left to Pingora.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tagway_config::Limits;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::time::timeout;

/// One TLS record. A request that is no larger usually comes whole, and can take the fast path.
const READ_SIZE: usize = 16 << 10;

#[derive(Debug, Clone, Copy)]
pub struct HeadLimits {
    size: usize,
    deadline: Duration,
}

impl From<&Limits> for HeadLimits {
    fn from(limits: &Limits) -> Self {
        Self {
            size: limits.header_size.try_into().unwrap_or(usize::MAX),
            deadline: limits.header_timeout,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum NoHead {
    /// The client left or never began a request, so there is nothing to answer.
    Absent,
    TooSlow,
    TooLarge,
    NotHttp,
}

/// Returns a whole head, and whatever came with it. `given_up` ends the wait for a request to
/// begin, but never cuts one short.
pub async fn read(
    stream: &mut (impl AsyncRead + Unpin),
    limits: HeadLimits,
    given_up: impl Future<Output = ()>,
) -> Result<BytesMut, NoHead> {
    let mut head = tokio::select! {
        biased;
        begun = beginning(stream, limits.size) => begun?,
        () = given_up => return Err(NoHead::Absent),
    };
    // No method starts so. It is most often TLS, which would otherwise wait out the deadline.
    if !head[0].is_ascii_graphic() {
        return Err(NoHead::NotHttp);
    }
    // Nearly every head comes whole, and needs no timer.
    if head.len() > limits.size || !(head.ends_with(b"\r\n\r\n") || has_empty_line(&head)) {
        let rest = timeout(limits.deadline, finish(stream, &mut head, limits.size));
        Box::pin(rest).await.unwrap_or(Err(NoHead::TooSlow))?;
    }
    Ok(head)
}

/// Skips empty lines, which some clients send after a body (RFC 9112, section 2.2).
async fn beginning(stream: &mut (impl AsyncRead + Unpin), max: usize) -> Result<BytesMut, NoHead> {
    let (mut bytes, mut skipped) = (BytesMut::new(), 0);
    while bytes.is_empty() {
        if skipped > max {
            return Err(NoHead::TooLarge);
        }
        read_more(stream, &mut bytes).await?;
        let blank = bytes.iter().take_while(|b| b"\r\n".contains(b)).count();
        bytes.advance(blank);
        skipped += blank;
    }
    Ok(bytes)
}

async fn finish(
    stream: &mut (impl AsyncRead + Unpin),
    head: &mut BytesMut,
    max: usize,
) -> Result<(), NoHead> {
    let mut searched = 0;
    while !has_empty_line(&head[searched..head.len().min(max)]) {
        if head.len() >= max {
            return Err(NoHead::TooLarge);
        }
        // The empty line may straddle two reads.
        searched = head.len().saturating_sub(2);
        read_more(stream, head).await?;
    }
    Ok(())
}

/// A bare LF ends a line too, as it does for Pingora's parser.
fn has_empty_line(bytes: &[u8]) -> bool {
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n').skip(1);
    lines.any(|line| matches!(line, b"\n" | b"\r\n"))
}

/// Reads by way of the stack, so that a connection that waits holds no buffer.
async fn read_more(
    stream: &mut (impl AsyncRead + Unpin),
    bytes: &mut BytesMut,
) -> Result<(), NoHead> {
    poll_fn(|context| {
        let mut space = [MaybeUninit::uninit(); READ_SIZE];
        let mut space = ReadBuf::uninit(&mut space);
        let outcome = ready!(Pin::new(&mut *stream).poll_read(context, &mut space));
        bytes.extend_from_slice(space.filled());
        let open = outcome.is_ok() && !space.filled().is_empty();
        Poll::Ready(open.then_some(()).ok_or(NoHead::Absent))
    })
    .await
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    /// Gives `text` in two reads, cut at every possible place.
    async fn assert_read(text: &str, size: usize, expected: Result<&str, NoHead>) {
        let limits = HeadLimits {
            size,
            ..HeadLimits::from(&Limits::default())
        };
        let expected = expected.map(BytesMut::from);
        for cut in 0..text.len() {
            let (first, second) = text.as_bytes().split_at(cut);
            let mut stream = AsyncReadExt::chain(first, second);
            let head = read(&mut stream, limits, std::future::pending()).await;
            assert_eq!(head, expected, "{text:?} cut at {cut}");
        }
    }

    #[tokio::test]
    async fn the_end_is_found_with_any_line_ending_however_it_arrives() {
        for ending in ["\r\n\r\n", "\n\n", "\r\n\n", "\n\r\n"] {
            let head = format!("GET / HTTP/1.1\r\nHost: a{ending}");
            assert_read(&head, 100, Ok(&head)).await;
            assert_read(&format!("\r\n\n{head}"), 100, Ok(&head)).await;
        }
        assert_read("GET / HTTP/1.1\r\nHost: a\r\n", 100, Err(NoHead::Absent)).await;
    }

    #[tokio::test]
    async fn the_size_limit_is_exact_and_bounds_empty_lines_too() {
        let head = "GET / HTTP/1.0\r\n\r\n";
        assert_read(head, head.len(), Ok(head)).await;
        assert_read(head, head.len() - 1, Err(NoHead::TooLarge)).await;
        assert_read(&"\n".repeat(20), 10, Err(NoHead::TooLarge)).await;
    }
}
