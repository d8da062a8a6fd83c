//! An HTTP/1 message as it arrived, less what must differ from one proxy to the next.

use std::fmt;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpStream;

pub type Reader = BufReader<TcpStream>;

#[derive(PartialEq, Eq)]
pub struct Message {
    /// Order and letter case count.
    pub head: String,
    /// Without its chunks' boundaries, which depend on timing.
    pub body: Vec<u8>,
    pub is_whole: bool,
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            head,
            body,
            is_whole,
        } = self;
        write!(f, "{head:?} and {} bytes, whole: {is_whole}", body.len())
    }
}

/// Hides the values that tagway makes up. Those that cases bring are shorter, and stay.
pub fn masked(line: &str) -> String {
    let made_up = ["date", "x-request-id", "x-forwarded-port"];
    match line.split_once(':') {
        Some((name, value))
            if made_up.contains(&&*name.to_lowercase()) && value.trim().len() > 3 =>
        {
            format!("{name}: *\r\n")
        }
        _ => line.to_owned(),
    }
}

async fn line(reader: &mut Reader) -> Option<String> {
    let mut line = String::new();
    reader.read_line(&mut line).await.ok()?;
    line.ends_with('\n').then_some(line)
}

impl Message {
    /// `None` if the connection ends first.
    pub async fn read_head(reader: &mut Reader) -> Option<Self> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head += &masked(&line(reader).await?);
        }
        Some(Self {
            head,
            body: Vec::new(),
            is_whole: true,
        })
    }

    pub fn header(&self, wanted: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find_map(|(name, value)| name.eq_ignore_ascii_case(wanted).then_some(value))
    }

    /// Only a response may have a body that `ends_by_close`.
    pub async fn read_body(&mut self, reader: &mut Reader, ends_by_close: bool) {
        let length = self.header("content-length").map(|it| it.parse().unwrap());
        let read = match length {
            _ if self.header("transfer-encoding").is_some() => self.read_chunks(reader).await,
            Some(length) => self.read(reader, length).await,
            None if ends_by_close => reader.read_to_end(&mut self.body).await.ok().map(drop),
            None => Some(()),
        };
        self.is_whole = read.is_some();
    }

    async fn read_chunks(&mut self, reader: &mut Reader) -> Option<()> {
        loop {
            let size = u64::from_str_radix(line(reader).await?.trim(), 16).unwrap();
            self.read(reader, size).await?;
            assert_eq!(line(reader).await?, "\r\n");
            if size == 0 {
                return Some(());
            }
        }
    }

    async fn read(&mut self, reader: &mut Reader, length: u64) -> Option<()> {
        let read = reader.take(length).read_to_end(&mut self.body).await.ok()?;
        (read as u64 == length).then_some(())
    }
}
