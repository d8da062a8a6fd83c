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
use hickory_resolver::system_conf::read_system_conf;
use tagway_config::Address;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket, lookup_host};
use tokio::time::timeout;

const DNS_PORT: u16 = 53;
const UDP_ATTEMPTS: usize = 3;
const UDP_TIMEOUT: Duration = Duration::from_secs(2);
const TCP_TIMEOUT: Duration = Duration::from_secs(10);
/// The largest UDP reply that no common network has to fragment.
const MAX_UDP_PAYLOAD: u16 = 1232;
/// A UDP reply of up to this size had room for more records, so it lacks none.
const SMALL_REPLY: usize = 512;

/// A DNS server. Any one of its addresses speaks for it, since this machine may lack IPv6 or IPv4.
#[derive(Clone)]
pub struct Server {
    pub name: String,
    pub addresses: Vec<SocketAddr>,
    /// The wait for each attempt by UDP.
    pub(crate) udp_timeout: Duration,
    pub(crate) tcp_timeout: Duration,
}

pub struct Reply {
    pub message: Message,
    /// The message as it arrived, which is what a signature covers.
    pub bytes: Vec<u8>,
    /// The address that sent it, if it came by UDP.
    by_udp_from: Option<SocketAddr>,
}

impl Server {
    pub fn new(name: String, addresses: Vec<SocketAddr>) -> Self {
        Self {
            name,
            addresses,
            udp_timeout: UDP_TIMEOUT,
            tcp_timeout: TCP_TIMEOUT,
        }
    }

    /// The servers in `/etc/resolv.conf`.
    pub fn of_system() -> anyhow::Result<Vec<Self>> {
        let (system, _) = read_system_conf()?;
        let ips = system.name_servers().iter().map(|server| server.ip);
        let server = |ip: IpAddr| Self::new(ip.to_string(), vec![SocketAddr::new(ip, DNS_PORT)]);
        Ok(ips.map(server).collect())
    }

    pub async fn resolve(address: &Address) -> anyhow::Result<Self> {
        let found = lookup_host((address.host(), address.port())).await;
        let found = found.with_context(|| format!("cannot resolve the DNS server {address}"))?;
        Ok(Self::new(address.to_string(), found.collect()))
    }

    /// Returns the reply to a query, whatever its response code.
    pub async fn query(&self, name: &Name, kind: RecordType) -> anyhow::Result<Message> {
        Ok(self.exchange(&query(name, kind)).await?.message)
    }

    /// Returns the reply to a query, if it says which records there are or that there are none.
    pub async fn lookup(&self, name: &Name, kind: RecordType) -> anyhow::Result<Message> {
        self.check_code(self.query(name, kind).await?, name)
    }

    /// Like [`Self::lookup`], but asks again by TCP after any large UDP reply. By default, Consul
    /// leaves out the records that do not fit, and does not mark the reply as truncated.
    pub(crate) async fn lookup_whole(
        &self,
        name: &Name,
        kind: RecordType,
    ) -> anyhow::Result<Message> {
        let request = query(name, kind);
        let mut reply = self.exchange(&request).await?;
        // If TCP fails, the UDP reply is the best that the server gives.
        if let Some(address) = reply.by_udp_from
            && reply.bytes.len() > SMALL_REPLY
            && let Ok(whole) = self.exchange_by_tcp(address, &request).await
        {
            reply = whole;
        }
        self.check_code(reply.message, name)
    }

    fn check_code(&self, reply: Message, name: &Name) -> anyhow::Result<Message> {
        match reply.metadata.response_code {
            ResponseCode::NoError | ResponseCode::NXDomain => Ok(reply),
            code => bail!("{self} answers {} for {name}", mnemonic(code)),
        }
    }

    pub async fn exchange(&self, request: &Message) -> anyhow::Result<Reply> {
        let mut failure = anyhow!("it has no address");
        for address in &self.addresses {
            match self.exchange_at(*address, request).await {
                Ok(reply) => return Ok(reply),
                Err(cause) => failure = cause,
            }
        }
        Err(failure.context(format!("cannot reach {self}")))
    }

    async fn exchange_at(&self, address: SocketAddr, request: &Message) -> anyhow::Result<Reply> {
        let (id, bytes) = (request.metadata.id, request.to_vec()?);
        let reply = by_udp(address, id, &bytes, self.udp_timeout).await?;
        if is_truncated(&reply) {
            let by_tcp = self.exchange_by_tcp(address, request).await;
            return by_tcp.context("its answer is too large for UDP, and TCP fails");
        }
        Reply::parse(reply, request, Some(address))
    }

    async fn exchange_by_tcp(
        &self,
        address: SocketAddr,
        request: &Message,
    ) -> anyhow::Result<Reply> {
        let bytes = request.to_vec()?;
        let reply = timeout(self.tcp_timeout, by_tcp(address, &bytes)).await??;
        Reply::parse(reply, request, None)
    }
}

impl Reply {
    fn parse(
        bytes: Vec<u8>,
        request: &Message,
        by_udp_from: Option<SocketAddr>,
    ) -> anyhow::Result<Self> {
        let message = Message::from_vec(&bytes).context("its answer is malformed")?;
        ensure!(
            message.metadata.id == request.metadata.id
                && message.metadata.message_type == MessageType::Response,
            "it sent something other than the answer"
        );
        Ok(Self {
            message,
            bytes,
            by_udp_from,
        })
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

fn query(name: &Name, kind: RecordType) -> Message {
    let mut request = Message::query();
    request.metadata.recursion_desired = true;
    request.add_query(Query::query(name.clone(), kind));
    let mut edns = Edns::new();
    edns.set_max_payload(MAX_UDP_PAYLOAD);
    request.set_edns(edns);
    request
}

/// Reads the TC bit from the header, since the rest of a truncated message may not parse.
fn is_truncated(reply: &[u8]) -> bool {
    reply.get(2).is_some_and(|flags| flags & 0b10 != 0)
}

async fn by_udp(
    address: SocketAddr,
    id: u16,
    request: &[u8],
    wait: Duration,
) -> anyhow::Result<Vec<u8>> {
    let any_address: IpAddr = match address {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any_address, 0)).await?;
    socket.connect(address).await?;
    for _ in 0..UDP_ATTEMPTS {
        socket.send(request).await?;
        if let Ok(reply) = timeout(wait, receive(&socket, id)).await {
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
