//! TLS for QUIC, with the same options and certificates as over TCP.
//!
//! quinn starts a session before it has read the ClientHello, but the options depend on the host
//! that the client asks for. So [`LazySession`] collects the ClientHello, has the options chosen,
//! and only then starts the session that rustls runs.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::{HandshakeData, QuicServerConfig};
use quinn::crypto::{
    self, ExportKeyingMaterialError, HeaderKey, KeyPair, Keys, PacketKey, UnsupportedVersion,
};
use quinn::{ConnectionId, Side, TransportErrorCode};
use quinn_proto::TransportError;
use quinn_proto::transport_parameters::TransportParameters;
use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, ResolvesServerCertUsingSni};
use rustls::version::TLS13;
use rustls::{AlertDescription, ServerConfig};
use tagway_wire::h3::take_varint;

use super::acceptor::Acceptor;
use super::{Session, Tls, provider};

/// The size of one TLS record. That is several times a post-quantum ClientHello.
const MAX_HELLO_LEN: usize = 16 << 10;
/// A handshake message begins with its type, and three bytes of length.
const MESSAGE_HEADER_LEN: usize = 4;
/// The ID of the transport parameter `max_idle_timeout` (RFC 9000, section 18.2).
const MAX_IDLE_TIMEOUT: u64 = 0x01;

/// Names the options for a ClientHello, or gives the reason to refuse it.
type ChooseOptions = dyn Fn(&ClientHello<'_>) -> Result<String, &'static str> + Send + Sync;

/// The TLS of one QUIC endpoint.
pub(crate) struct QuicTls {
    tls: Arc<Tls>,
    /// Protects the packets that precede the choice of options. It has no certificate.
    initial: Arc<dyn crypto::ServerConfig>,
}

impl QuicTls {
    pub fn new(tls: Arc<Tls>) -> anyhow::Result<Self> {
        let config = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
        let initial = Arc::new(QuicServerConfig::try_from(config)?);
        Ok(Self { tls, initial })
    }

    /// The config for the endpoint itself, with which no handshake can succeed.
    pub fn for_endpoint(&self) -> Arc<dyn crypto::ServerConfig> {
        self.initial.clone()
    }

    /// The config for one client's handshake.
    pub fn for_client(
        &self,
        choose: impl Fn(&ClientHello<'_>) -> Result<String, &'static str> + Send + Sync + 'static,
    ) -> Arc<dyn crypto::ServerConfig> {
        Arc::new(LazyConfig {
            tls: self.tls.clone(),
            initial: self.initial.clone(),
            choose: Box::new(choose),
        })
    }
}

/// The results of a QUIC handshake.
pub(crate) struct QuicSession {
    pub tls: Session,
    /// How long the client keeps a connection that carries no packet. `None` is without limit.
    pub client_idle_timeout: Option<Duration>,
}

impl QuicSession {
    /// The connection must have completed its handshake, with a config from [`QuicTls::for_client`].
    pub fn of(connection: &quinn::Connection) -> Option<Self> {
        Some(*connection.handshake_data()?.downcast().ok()?)
    }
}

struct LazyConfig {
    tls: Arc<Tls>,
    initial: Arc<dyn crypto::ServerConfig>,
    choose: Box<ChooseOptions>,
}

impl crypto::ServerConfig for LazyConfig {
    fn initial_keys(&self, version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.initial.initial_keys(version, id)
    }

    fn retry_tag(&self, version: u32, id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.initial.retry_tag(version, id, packet)
    }

    fn start_session(
        self: Arc<Self>,
        version: u32,
        parameters: &TransportParameters,
    ) -> Box<dyn crypto::Session> {
        Box::new(LazySession {
            inner: self.initial.clone().start_session(version, parameters),
            config: self,
            version,
            parameters: *parameters,
            hello: Vec::new(),
            acceptor: None,
        })
    }
}

/// A session that picks its options by the ClientHello.
struct LazySession {
    /// Until the options are chosen, this is a session that is given no input.
    inner: Box<dyn crypto::Session>,
    config: Arc<LazyConfig>,
    version: u32,
    parameters: TransportParameters,
    /// What has arrived of the ClientHello.
    hello: Vec<u8>,
    acceptor: Option<Arc<Acceptor>>,
}

impl LazySession {
    /// Starts the real session. `hello` is one whole message.
    fn start(&mut self, hello: &[u8]) -> Result<(), &'static str> {
        let accepted = parse_hello(hello).ok_or("the ClientHello is malformed")?;
        let name = (self.config.choose)(&accepted.client_hello())?;
        let acceptor = self.config.tls.acceptors.load().get(&name).cloned();
        let acceptor = acceptor.ok_or("the host's TLS options are unusable")?;
        let config = acceptor.quic.clone();
        let config = config.ok_or("the host's TLS options do not allow HTTP/3")?;
        self.inner = config.start_session(self.version, &self.parameters);
        self.acceptor = Some(acceptor);
        Ok(())
    }
}

/// The length of the handshake message that `bytes` begins with, once its header has arrived.
fn message_length(bytes: &[u8]) -> Option<usize> {
    let [_, high, middle, low] = *bytes.first_chunk::<MESSAGE_HEADER_LEN>()?;
    Some(MESSAGE_HEADER_LEN + u32::from_be_bytes([0, high, middle, low]) as usize)
}

/// rustls parses a ClientHello only from TLS records, which QUIC does not have. So this wraps one
/// around it.
fn parse_hello(hello: &[u8]) -> Option<rustls::server::Accepted> {
    let [high, low] = u16::try_from(hello.len()).ok()?.to_be_bytes();
    let record = [&[0x16, 0x03, 0x01, high, low][..], hello].concat();
    let (mut parser, mut unread) = (rustls::server::Acceptor::default(), &record[..]);
    while !unread.is_empty() {
        parser.read_tls(&mut unread).ok().filter(|read| *read > 0)?;
    }
    parser.accept().ok()?
}

fn refusal(reason: &str) -> TransportError {
    TransportError {
        code: TransportErrorCode::crypto(AlertDescription::HandshakeFailure.into()),
        frame: None,
        reason: reason.to_owned(),
    }
}

/// Reads `max_idle_timeout` from the encoded parameters, since quinn keeps their fields private.
fn idle_timeout(parameters: &TransportParameters) -> Option<Duration> {
    let mut encoded = Vec::new();
    parameters.write(&mut encoded);
    let mut rest = &encoded[..];
    loop {
        let (id, length) = (take_varint(&mut rest)?, take_varint(&mut rest)?);
        if id == MAX_IDLE_TIMEOUT {
            let milliseconds = take_varint(&mut rest).filter(|it| *it > 0);
            return milliseconds.map(Duration::from_millis);
        }
        rest = rest.get(usize::try_from(length).ok()?..)?;
    }
}

impl crypto::Session for LazySession {
    fn read_handshake(&mut self, bytes: &[u8]) -> Result<bool, TransportError> {
        if self.acceptor.is_some() {
            return self.inner.read_handshake(bytes);
        }
        self.hello.extend_from_slice(bytes);
        let Some(length) = message_length(&self.hello) else {
            return Ok(false);
        };
        if length > MAX_HELLO_LEN {
            return Err(refusal("the ClientHello is too large"));
        }
        if self.hello.len() < length {
            return Ok(false);
        }
        let received = std::mem::take(&mut self.hello);
        self.start(&received[..length]).map_err(refusal)?;
        self.inner.read_handshake(&received)
    }

    /// Returns a [`QuicSession`].
    fn handshake_data(&self) -> Option<Box<dyn Any>> {
        let data = self.inner.handshake_data()?;
        let server_name = data.downcast::<HandshakeData>().ok()?.server_name;
        let client_chain = match self.inner.peer_identity() {
            Some(chain) => *chain.downcast::<Vec<CertificateDer<'static>>>().ok()?,
            None => Vec::new(),
        };
        let acceptor = self.acceptor.as_deref()?;
        let parameters = self.inner.transport_parameters().ok()??;
        Some(Box::new(QuicSession {
            tls: Session::new(server_name.as_deref(), client_chain, acceptor),
            client_idle_timeout: idle_timeout(&parameters),
        }))
    }

    fn initial_keys(&self, id: &ConnectionId, side: Side) -> Keys {
        self.inner.initial_keys(id, side)
    }

    fn peer_identity(&self) -> Option<Box<dyn Any>> {
        self.inner.peer_identity()
    }

    /// There is no 0-RTT, because anyone who sees such a request can replay it.
    fn early_crypto(&self) -> Option<(Box<dyn HeaderKey>, Box<dyn PacketKey>)> {
        None
    }

    fn early_data_accepted(&self) -> Option<bool> {
        self.inner.early_data_accepted()
    }

    fn is_handshaking(&self) -> bool {
        self.inner.is_handshaking()
    }

    fn transport_parameters(&self) -> Result<Option<TransportParameters>, TransportError> {
        self.inner.transport_parameters()
    }

    fn write_handshake(&mut self, out: &mut Vec<u8>) -> Option<Keys> {
        self.inner.write_handshake(out)
    }

    fn next_1rtt_keys(&mut self) -> Option<KeyPair<Box<dyn PacketKey>>> {
        self.inner.next_1rtt_keys()
    }

    fn is_valid_retry(&self, id: &ConnectionId, header: &[u8], payload: &[u8]) -> bool {
        self.inner.is_valid_retry(id, header, payload)
    }

    fn export_keying_material(
        &self,
        output: &mut [u8],
        label: &[u8],
        context: &[u8],
    ) -> Result<(), ExportKeyingMaterialError> {
        self.inner.export_keying_material(output, label, context)
    }
}
