//! Tests that a mirrored request is sent in the protocol of the instance that gets it.

use std::net::SocketAddr;

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};

use super::rig::{Instance, Manner, Pair, Rig, Version};
use crate::upstream_tls::Authority;

async fn assert_mirrored(canary: &Instance, address: SocketAddr, proto: &str, config: &str) {
    let config = format!(
        "{config}
        [filter.copy]\ntype = 'mirror'\npool = 'canary'
        [[service]]\nname = 'app'\naddress = '{address}'
        tags = ['canary', 'tagway.route=/ proto={proto}']"
    );
    let rig = Rig::with(Pair::HTTP1, &config, "use=copy").await;
    let mut client = rig.client().await;
    for (start, body) in [("POST /buy?now", "order"), ("GET /", "")] {
        client.send(start, body.as_bytes());
        rig.instance.next().await.answer("200", "real").await;
        assert_eq!(client.success().await, "real");
        let copy = canary.next().await;
        assert_eq!(copy.head.start, start);
        assert_eq!(copy.head.get("tagway-mirror"), Some("1"));
        assert_eq!(copy.answer("200", "dropped").await, body);
    }
}

/// An address at which `plain` is served over TLS.
async fn behind_tls(authority: &Authority, plain: SocketAddr) -> SocketAddr {
    let acceptor = authority.acceptor("127.0.0.1", false);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let handshake = acceptor.accept(socket);
            tokio::spawn(async move {
                let mut outer = handshake.await?;
                copy_bidirectional(&mut outer, &mut TcpStream::connect(plain).await?).await
            });
        }
    });
    address
}

#[tokio::test]
async fn an_http_instance_gets_its_copy() {
    let canary = Instance::start(Version::Http1, Manner::Plain).await;
    assert_mirrored(&canary, canary.address, "http", "").await;
}

#[tokio::test]
async fn an_h2c_instance_gets_its_copy() {
    let canary = Instance::start(Version::Http2, Manner::Plain).await;
    assert_mirrored(&canary, canary.address, "h2c", "").await;
}

#[tokio::test]
async fn an_https_instance_gets_its_copy() {
    let canary = Instance::start(Version::Http1, Manner::Plain).await;
    let authority = Authority::new();
    let address = behind_tls(&authority, canary.address).await;
    assert_mirrored(&canary, address, "https", &authority.trusted()).await;
}
