//! A client connection that a test drives byte for byte.

use std::io;
use std::net::SocketAddr;

use reqwest::header::HeaderMap;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{Reply, in_time};

/// A raw HTTP/1.1 client connection, for tests that must control each byte and each close.
pub struct Wire(BufReader<TcpStream>);

impl Wire {
    pub async fn open(address: SocketAddr) -> Self {
        Self::try_open(address).await.unwrap()
    }

    pub async fn try_open(address: SocketAddr) -> io::Result<Self> {
        Ok(Self(BufReader::new(TcpStream::connect(address).await?)))
    }

    pub async fn send(&mut self, text: &str) {
        self.0.write_all(text.as_bytes()).await.unwrap();
    }

    /// Sends a GET, and does not wait for the reply.
    pub async fn ask(&mut self, path: &str) {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: a\r\n\r\n"))
            .await;
    }

    pub async fn get(&mut self, path: &str) -> Reply {
        self.ask(path).await;
        self.reply().await
    }

    /// Reads one reply, which must have a `Content-Length`.
    pub async fn reply(&mut self) -> Reply {
        let status = self.line().await;
        let status = status.split(' ').nth(1).expect("a reply").parse().unwrap();
        let mut headers = HeaderMap::new();
        while let Some((name, value)) = self.line().await.split_once(':') {
            let name: reqwest::header::HeaderName = name.parse().unwrap();
            headers.append(name, value.trim().parse().unwrap());
        }
        let length = headers["content-length"].to_str().unwrap();
        let mut body = vec![0; length.parse().unwrap()];
        in_time("a body", self.0.read_exact(&mut body))
            .await
            .unwrap();
        let body = String::from_utf8(body).unwrap();
        Reply {
            status,
            headers,
            body,
        }
    }

    /// Waits for the other side to close, with nothing more said.
    pub async fn closed(&mut self) {
        assert_eq!(self.line().await, "");
    }

    async fn line(&mut self) -> String {
        let mut line = String::new();
        in_time("a line", self.0.read_line(&mut line))
            .await
            .unwrap();
        line
    }
}
