//! A WebSocket to an `App`, which echoes every message.

use std::net::SocketAddr;

use futures::{SinkExt, StreamExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::{MaybeTlsStream, WebSocketStream, connect_async};

use super::in_time;

/// The client end of a WebSocket to an `App`.
pub struct Chat(WebSocketStream<MaybeTlsStream<TcpStream>>);

impl Chat {
    pub async fn open(address: SocketAddr) -> Self {
        let connect = connect_async(format!("ws://{address}/chat"));
        Self(in_time("a WebSocket", connect).await.unwrap().0)
    }

    pub async fn assert_echo(&mut self) {
        let message = Message::text(fastrand::u64(..).to_string());
        self.0.send(message.clone()).await.unwrap();
        let echo = in_time("an echo", self.0.next()).await;
        assert_eq!(echo.expect("an open WebSocket").unwrap(), message);
    }

    /// Waits for a close frame with the code 1001, and for an orderly end.
    pub async fn goes_away(mut self) {
        let next = in_time("a close frame", self.0.next()).await;
        let Some(Ok(Message::Close(Some(close)))) = next else {
            panic!("not a close frame: {next:?}");
        };
        assert_eq!(u16::from(close.code), 1001);
        assert!(in_time("the end", self.0.next()).await.is_none());
    }

    /// Waits, in silence, for the other side to end the connection.
    pub async fn closed(mut self) {
        let next = in_time("the WebSocket to close", self.0.next()).await;
        assert!(!matches!(next, Some(Ok(Message::Text(_)))), "{next:?}");
    }
}
