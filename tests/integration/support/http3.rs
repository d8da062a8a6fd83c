//! An HTTP/3 client on quinn and h3. It never retries, and tells a request that the server refused,
//! which may be sent again on a new connection, from one that was lost.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use h3::client::{RequestStream, SendRequest};
use h3::error::{Code, StreamError};
use http::Request;
use quinn::crypto::rustls::QuicClientConfig;
use quinn::{Connection, Endpoint, RecvStream, VarInt};
use rustls::client::WantsClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, ConfigBuilder, DigitallySignedStruct, SignatureScheme};
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;

use super::Reply;

const CONTROL_STREAM: u64 = 0;
const GOAWAY_FRAME: u64 = 7;

/// The sending half of a request's stream. Dropping it ends the body, and `cancel` aborts it.
pub type Upload = RequestStream<h3_quinn::SendStream<Bytes>, Bytes>;
/// The receiving half of a request's stream. Dropping it tells the server to stop sending.
pub type Download = RequestStream<h3_quinn::RecvStream, Bytes>;

#[derive(Debug, PartialEq)]
pub enum Failure {
    /// The request was not processed: it was never sent, a GOAWAY left it out, or its stream was
    /// reset with `H3_REQUEST_REJECTED`.
    Refused,
    /// Any other failure, with its cause.
    Lost(String),
}

/// One connection, on a UDP socket of its own. It closes with its last clone.
#[derive(Clone)]
pub struct Client {
    sender: SendRequest<h3_quinn::OpenStreams, Bytes>,
    /// The first stream that the server's latest GOAWAY leaves out.
    goaway: watch::Receiver<Option<u64>>,
    connection: Arc<CloseOnDrop>,
}

struct CloseOnDrop(Connection);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        let code = VarInt::from_u64(Code::H3_NO_ERROR.value()).unwrap();
        self.0.close(code, b"");
    }
}

impl Client {
    /// Sends `name` as the SNI, and accepts any certificate.
    pub async fn connect(address: SocketAddr, name: &str) -> Result<Self, Failure> {
        Self::connect_with(address, name, tls().with_no_client_auth()).await
    }

    /// For a client certificate, pass `tls().with_client_auth_cert(chain, key).unwrap()`.
    pub async fn connect_with(
        address: SocketAddr,
        name: &str,
        mut tls: ClientConfig,
    ) -> Result<Self, Failure> {
        tls.alpn_protocols = vec![b"h3".to_vec()];
        let config = quinn::ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        let loopback: IpAddr = if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        };
        let endpoint = Endpoint::client(SocketAddr::new(loopback, 0)).unwrap();
        let connecting = endpoint.connect_with(config, address, name).unwrap();
        let quic = connecting.await.map_err(lost)?;
        let handshake = h3::client::new(h3_quinn::Connection::new(quic.clone()));
        let (driver, sender) = handshake.await.map_err(lost)?;

        // h3's driver keeps a GOAWAY's stream ID to itself, so the server's streams are read here.
        // The driver is only kept, since it owns the client's control stream.
        let (announcer, goaway) = watch::channel(None);
        let connection = Arc::new(CloseOnDrop(quic.clone()));
        tokio::spawn(async move {
            while let Ok(stream) = quic.accept_uni().await {
                tokio::spawn(read_server_stream(stream, announcer.clone()));
            }
            drop(driver);
        });
        Ok(Self {
            sender,
            goaway,
            connection,
        })
    }

    /// The QUIC connection, for frames that h3 would not send, and to see how it closed.
    pub fn quic(&self) -> &Connection {
        &self.connection.0
    }

    pub fn has_goaway(&self) -> bool {
        self.goaway.borrow().is_some()
    }

    /// `url` is whole, as in `https://shop.test/cart`.
    pub async fn get(&self, url: &str) -> Result<Reply, Failure> {
        self.send(Request::get(url).body(Bytes::new()).unwrap())
            .await
    }

    /// Sends a whole request, and reads the final reply to its end.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Reply, Failure> {
        let (parts, body) = request.into_parts();
        let (mut upload, mut download) = self.open(Request::from_parts(parts, ())).await?;
        let id = download.id().into_inner();
        // A failed upload is the server's early reply or reset, which the download shows.
        let uploading = async move {
            if body.is_empty() || upload.send_data(body).await.is_ok() {
                upload.finish().await.ok();
            }
        };
        let downloading = async move {
            let head = loop {
                let received = tokio::select! {
                    biased;
                    received = download.recv_response() => received,
                    true = self.is_left_out(id) => return Err(Failure::Refused),
                };
                match received {
                    Ok(head) if head.status().is_informational() => {}
                    Ok(head) => break head,
                    Err(error) => return Err(self.classify(error, id).await),
                }
            };
            let mut body = Vec::new();
            while let Some(part) = next_part(&mut download).await.map_err(lost)? {
                body.extend_from_slice(&part);
            }
            Ok(Reply {
                status: head.status().as_u16(),
                headers: head.headers().clone(),
                body: String::from_utf8_lossy(&body).into_owned(),
            })
        };
        tokio::join!(uploading, downloading).1
    }

    /// Sends a request's head, and leaves the rest to the caller. Each `recv_response` on the
    /// download gives one head, interim or final.
    pub async fn open(&self, head: Request<()>) -> Result<(Upload, Download), Failure> {
        if self.has_goaway() {
            return Err(Failure::Refused);
        }
        let mut sender = self.sender.clone();
        match sender.send_request(head).await {
            Ok(stream) => Ok(stream.split()),
            Err(error) if is_rejection(&error) || self.is_closed() => Err(Failure::Refused),
            Err(error) => Err(lost(error)),
        }
    }

    fn is_closed(&self) -> bool {
        self.quic().close_reason().is_some()
    }

    async fn classify(&self, error: StreamError, id: u64) -> Failure {
        if is_rejection(&error) || (self.is_closed() && self.is_left_out(id).await) {
            return Failure::Refused;
        }
        lost(error)
    }

    /// Waits for a GOAWAY that leaves the stream out. False if the connection ends without one.
    async fn is_left_out(&self, id: u64) -> bool {
        let mut goaway = self.goaway.clone();
        let left_out = goaway.wait_for(|first| first.is_some_and(|first| id >= first));
        left_out.await.is_ok()
    }
}

/// The next part of a reply's body. After `None`, `recv_trailers` gives the trailers.
pub async fn next_part(download: &mut Download) -> Result<Option<Bytes>, StreamError> {
    let part = download.recv_data().await?;
    Ok(part.map(|mut part| part.copy_to_bytes(part.remaining())))
}

/// Aborts a request's body. To cancel the whole request, also drop its download.
pub fn cancel(upload: &mut Upload) {
    upload.stop_stream(Code::H3_REQUEST_CANCELLED);
}

/// A folder for `--cert-dir`, with one self-signed certificate for `name`.
pub fn certificate_folder(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    write_certificate(folder.path(), name);
    folder
}

pub(super) fn write_certificate(folder: &Path, name: &str) {
    let key = rcgen::KeyPair::generate().unwrap();
    let params = rcgen::CertificateParams::new([name.to_owned()]).unwrap();
    let pem = params.self_signed(&key).unwrap().pem() + key.serialize_pem().as_str();
    fs::write(folder.join("default.pem"), pem).unwrap();
}

/// The start of a TLS config that accepts any certificate.
pub fn tls() -> ConfigBuilder<ClientConfig, WantsClientCert> {
    #[allow(deprecated, reason = "ring is the provider that Pingora uses")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyCertificate(provider)))
}

/// Reads a variable-length integer, as RFC 9000 section 16 defines it.
pub async fn read_varint(stream: &mut RecvStream) -> std::io::Result<u64> {
    let first = stream.read_u8().await?;
    let mut value = u64::from(first & 0x3f);
    for _ in 1..(1u8 << (first >> 6)) {
        value = (value << 8) | u64::from(stream.read_u8().await?);
    }
    Ok(value)
}

/// Reads one of the server's unidirectional streams until it ends, and announces each GOAWAY.
async fn read_server_stream(
    mut stream: RecvStream,
    goaway: watch::Sender<Option<u64>>,
) -> std::io::Result<()> {
    if read_varint(&mut stream).await? != CONTROL_STREAM {
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
        return Ok(());
    }
    loop {
        let kind = read_varint(&mut stream).await?;
        let length = read_varint(&mut stream).await?;
        if kind == GOAWAY_FRAME {
            let first_left_out = read_varint(&mut stream).await?;
            goaway.send_replace(Some(first_left_out));
        } else {
            let mut payload = AsyncReadExt::take(&mut stream, length);
            tokio::io::copy(&mut payload, &mut tokio::io::sink()).await?;
        }
    }
}

fn is_rejection(error: &StreamError) -> bool {
    let rejected = Code::H3_REQUEST_REJECTED.value();
    matches!(error, StreamError::RemoteTerminate { code, .. } if code.value() == rejected)
}

fn lost(cause: impl std::fmt::Display) -> Failure {
    Failure::Lost(cause.to_string())
}

#[derive(Debug)]
struct AnyCertificate(Arc<CryptoProvider>);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
