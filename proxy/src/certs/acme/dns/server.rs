//! Sends one DNS message to one server, and reads its reply.
//!
//! Nothing is cached, since the callers watch for a change. A message goes by UDP, and again by TCP
//! if the reply is truncated.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use hickory_proto::op::{Edns, Message, MessageType, Query, ResponseCode};
use hickory_proto::rr::{Name, RecordType};
use tagway_config::Address;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket, lookup_host};
use tokio::time::timeout;

const UDP_ATTEMPTS: usize = 3;
const UDP_TIMEOUT: Duration = Duration::from_secs(2);
const TCP_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest UDP reply that no common network has to fragment.
const MAX_UDP_PAYLOAD: u16 = 1232;

/// A DNS server. Any one of its addresses speaks for it, since this machine may lack IPv6 or IPv4.
#[derive(Clone)]
pub struct Server {
    pub name: String,
    pub addresses: Vec<SocketAddr>,
}

pub struct Reply {
    pub message: Message,
    /// The message as it arrived, which is what a signature covers.
    pub bytes: Vec<u8>,
}

impl Server {
    pub async fn resolve(address: &Address) -> anyhow::Result<Self> {
        let found = lookup_host((address.host(), address.port())).await;
        let found = found.with_context(|| format!("cannot resolve the DNS server {address}"))?;
        Ok(Self {
            name: address.to_string(),
            addresses: found.collect(),
        })
    }

    /// Returns the reply to a query, whatever its response code.
    pub async fn query(&self, name: &Name, kind: RecordType) -> anyhow::Result<Message> {
        let mut request = Message::query();
        request.metadata.recursion_desired = true;
        request.add_query(Query::query(name.clone(), kind));
        let mut edns = Edns::new();
        edns.set_max_payload(MAX_UDP_PAYLOAD);
        request.set_edns(edns);
        Ok(self.exchange(&request).await?.message)
    }

    /// Returns the reply to a query, if it says which records there are or that there are none.
    pub async fn lookup(&self, name: &Name, kind: RecordType) -> anyhow::Result<Message> {
        let reply = self.query(name, kind).await?;
        match reply.metadata.response_code {
            ResponseCode::NoError | ResponseCode::NXDomain => Ok(reply),
            code => bail!("{self} answers {} for {name}", mnemonic(code)),
        }
    }

    pub async fn exchange(&self, request: &Message) -> anyhow::Result<Reply> {
        let mut failure = anyhow!("it has no address");
        for address in &self.addresses {
            match exchange(*address, request).await {
                Ok(reply) => return Ok(reply),
                Err(cause) => failure = cause,
            }
        }
        Err(failure.context(format!("cannot reach {self}")))
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// The name of a response code in the RFCs and in servers' logs, such as `NOTAUTH`.
pub fn mnemonic(code: ResponseCode) -> String {
    format!("{code:?}").to_ascii_uppercase()
}

async fn exchange(address: SocketAddr, request: &Message) -> anyhow::Result<Reply> {
    let (id, bytes) = (request.metadata.id, request.to_vec()?);
    let mut reply = by_udp(address, id, &bytes).await?;
    if is_truncated(&reply) {
        let by_tcp = timeout(TCP_TIMEOUT, by_tcp(address, &bytes)).await;
        let by_tcp = by_tcp.unwrap_or_else(|elapsed| Err(elapsed.into()));
        reply = by_tcp.context("its answer is too large for UDP, and TCP fails")?;
    }
    let message = Message::from_vec(&reply).context("its answer is malformed")?;
    ensure!(
        message.metadata.id == id && message.metadata.message_type == MessageType::Response,
        "it sent something other than the answer"
    );
    Ok(Reply {
        message,
        bytes: reply,
    })
}

/// Reads the TC bit from the header, since the rest of a truncated message may not parse.
fn is_truncated(reply: &[u8]) -> bool {
    reply.get(2).is_some_and(|flags| flags & 0b10 != 0)
}

async fn by_udp(address: SocketAddr, id: u16, request: &[u8]) -> anyhow::Result<Vec<u8>> {
    let any_address: IpAddr = match address {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any_address, 0)).await?;
    socket.connect(address).await?;
    for _ in 0..UDP_ATTEMPTS {
        socket.send(request).await?;
        if let Ok(reply) = timeout(UDP_TIMEOUT, receive(&socket, id)).await {
            return reply;
        }
    }
    bail!("it does not answer")
}

async fn receive(socket: &UdpSocket, id: u16) -> anyhow::Result<Vec<u8>> {
    let mut buffer = vec![0; u16::MAX.into()];
    loop {
        let len = socket.recv(&mut buffer).await?;
        if buffer[..len].starts_with(&id.to_be_bytes()) {
            return Ok(buffer[..len].to_vec());
        }
    }
}

async fn by_tcp(address: SocketAddr, request: &[u8]) -> anyhow::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(address).await?;
    let len = u16::try_from(request.len())?.to_be_bytes();
    stream.write_all(&[&len[..], request].concat()).await?;
    let mut reply = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}
