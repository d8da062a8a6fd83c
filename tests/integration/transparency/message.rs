//! An HTTP/1 message, read leniently. Sloppy syntax is understood and noted, so that one reader
//! serves both for what a row sends and for what a proxy must have tidied.

use std::collections::BTreeSet;

use futures::FutureExt;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

/// Names are in lower case.
pub type Fields = Vec<(String, Vec<u8>)>;

pub trait Source: AsyncBufRead + Unpin {}

impl<T: AsyncBufRead + Unpin> Source for T {}

#[derive(Clone, Default)]
pub struct Message {
    /// The words of the request line or status line.
    pub start: Vec<Vec<u8>>,
    pub headers: Fields,
    /// The body without its chunk boundaries. After a 101, the bytes that came through the tunnel.
    pub body: Vec<u8>,
    pub trailers: Fields,
    pub is_cut_short: bool,
    pub flaws: BTreeSet<&'static str>,
}

impl Message {
    /// Reads a request from memory.
    pub fn request(mut bytes: &[u8]) -> Self {
        let read = async {
            let mut request = Self::read_head(&mut bytes).await?;
            request.read_request_body(&mut bytes).await;
            Some(request)
        };
        read.now_or_never().flatten().expect("a request head")
    }

    /// `None` if the connection ends first.
    pub async fn read_head(source: &mut impl Source) -> Option<Self> {
        let mut message = Self::default();
        let mut line = message.read_line(source).await?;
        while line.is_empty() {
            message.flaws.insert("a blank line before the head");
            line = message.read_line(source).await?;
        }
        let words = line.split(|&byte| byte == b' ');
        message.start = Vec::from_iter(words.filter(|word| !word.is_empty()).map(Vec::from));
        message.headers = message.read_fields(source).await?;
        if message.values("content-length").count() > 1 {
            message.flaws.insert("several lengths");
        }
        if message.is_chunked() && message.header("content-length").is_some() {
            message.flaws.insert("both a length and chunks");
        }
        if message.word(2) == b"HTTP/1.1" && message.header("host").is_none() {
            message.flaws.insert("HTTP/1.1 without Host");
        }
        Some(message)
    }

    pub async fn read_request_body(&mut self, source: &mut impl Source) {
        let read = match self.length() {
            _ if self.is_chunked() => self.read_chunks(source).await,
            length => self.read_exactly(source, length.unwrap_or(0)).await,
        };
        self.is_cut_short = read.is_none();
    }

    /// Follows RFC 9112 section 6.3.
    pub async fn read_reply_body(&mut self, source: &mut impl Source, request: &Self) {
        if request.word(0) == b"HEAD" || matches!(self.status(), 100..200 | 204 | 304) {
            return;
        }
        if self.is_chunked() && request.word(2) == b"HTTP/1.0" {
            self.flaws.insert("chunks for an HTTP/1.0 client");
        }
        let read = match self.length() {
            _ if self.is_chunked() => self.read_chunks(source).await,
            Some(length) => self.read_exactly(source, length).await,
            None => source.read_to_end(&mut self.body).await.ok().map(drop),
        };
        self.is_cut_short = read.is_none();
    }

    pub fn word(&self, index: usize) -> &[u8] {
        self.start.get(index).map_or(b"", Vec::as_slice)
    }

    /// 0 if this is no status line.
    pub fn status(&self) -> u16 {
        let status = String::from_utf8_lossy(self.word(1)).parse().ok();
        let is_reply = self.word(0).starts_with(b"HTTP/");
        status.filter(|_| is_reply).unwrap_or(0)
    }

    pub fn is_interim(&self) -> bool {
        matches!(self.status(), 100 | 102..200)
    }

    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.values(name).next()
    }

    /// Whether a header's comma-separated list holds `token`.
    pub fn lists(&self, name: &str, token: &str) -> bool {
        let mut items = self.values(name).flat_map(|it| it.split(|&b| b == b','));
        items.any(|item| item.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
    }

    pub fn is_chunked(&self) -> bool {
        self.lists("transfer-encoding", "chunked")
    }

    pub fn length(&self) -> Option<u64> {
        let length = str::from_utf8(self.header("content-length")?).ok()?;
        length.split(',').next()?.parse().ok()
    }

    fn values(&self, wanted: &str) -> impl Iterator<Item = &[u8]> {
        let named = self.headers.iter().filter(move |(name, _)| name == wanted);
        named.map(|(_, value)| value.as_slice())
    }

    async fn read_line(&mut self, source: &mut impl Source) -> Option<Vec<u8>> {
        let mut line = Vec::new();
        source.read_until(b'\n', &mut line).await.ok()?;
        line.pop_if(|byte| *byte == b'\n')?;
        if line.pop_if(|byte| *byte == b'\r').is_none() {
            self.flaws.insert("a bare LF");
        }
        Some(line)
    }

    async fn read_fields(&mut self, source: &mut impl Source) -> Option<Fields> {
        let mut fields = Fields::new();
        loop {
            let line = self.read_line(source).await?;
            if line.is_empty() {
                return Some(fields);
            }
            if let (b' ' | b'\t', Some((_, value))) = (line[0], fields.last_mut()) {
                self.flaws.insert("a folded line");
                value.push(b' ');
                value.extend(line.trim_ascii());
            } else if let Some(colon) = line.iter().position(|&byte| byte == b':') {
                let name = String::from_utf8_lossy(&line[..colon]).to_lowercase();
                if name.contains([' ', '\t']) {
                    self.flaws.insert("a space in a name");
                }
                fields.push((name.trim().into(), line[colon + 1..].trim_ascii().into()));
            } else {
                self.flaws.insert("a line with no colon");
            }
        }
    }

    async fn read_chunks(&mut self, source: &mut impl Source) -> Option<()> {
        loop {
            let line = self.read_line(source).await?;
            let line = String::from_utf8_lossy(&line);
            let size = u64::from_str_radix(line.split(';').next()?.trim(), 16).ok()?;
            if size == 0 {
                self.trailers = self.read_fields(source).await?;
                return Some(());
            }
            self.read_exactly(source, size).await?;
            self.read_line(source).await.filter(Vec::is_empty)?;
        }
    }

    async fn read_exactly(&mut self, source: &mut impl Source, length: u64) -> Option<()> {
        let read = source.take(length).read_to_end(&mut self.body).await.ok()?;
        (read as u64 == length).then_some(())
    }
}
