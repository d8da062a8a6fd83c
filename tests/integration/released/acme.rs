//! Tests the ACME records that the release stored, with a proxy whose CA is out of reach.

use reqwest::Client;
use reqwest::tls::TlsInfo;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use crate::support::{Launch, Port, Request, Tagway, eventually_eq};

const HOST: &str = "www.shop.test";
/// The folder of the records, under `tagway-secrets`. It is named after the hash of the recorded
/// directory's URL.
const FOLDER: &str = "acme/b1790404371d7f90";

/// The key of the record that has a certificate.
pub fn host_key() -> String {
    format!("tagway-secrets/{FOLDER}/hosts/www_shop_test-f76280fd79b1ff95")
}

pub fn challenge_key() -> String {
    format!("tagway-secrets/{FOLDER}/challenge")
}

/// A CA on whose port nothing listens, so any certificate that the proxy shows is a stored one.
pub struct AbsentAuthority(Port);

impl AbsentAuthority {
    pub fn new() -> Self {
        Self(Port::reserve())
    }

    /// A proxy that needs a certificate for the recorded host.
    pub fn launch(&self) -> Launch {
        let config = format!(
            "[[route]]\nmatch = '{HOST}/'\nrespond = 204\n\
             [acme]\ndirectory = '{}'\ndomains = ['{HOST}']\naccept_terms = true\n",
            self.directory()
        );
        let launch = Tagway::run().config(&config);
        launch.args(&["--listen-tls", "127.0.0.1:0"])
    }

    /// Moves a recorded key or path to this authority's folder. Others stay as they are.
    pub fn relocate(&self, key: &str) -> String {
        let hash = xxh3_64(self.directory().as_bytes());
        key.replace(FOLDER, &format!("acme/{hash:016x}"))
    }

    fn directory(&self) -> String {
        format!("https://{}/dir", self.0.address())
    }
}

/// Waits until the proxy shows the certificate in a host's `record`.
pub async fn wait_for_certificate(tagway: &Tagway, record: &Value) {
    let chain = record["value"]["pair"]["chain"].as_str().unwrap();
    let stored = CertificateDer::from_pem_slice(chain.as_bytes()).unwrap();
    let address = tagway.listener("websecure");
    // Comparing bytes in place of verifying keeps the clock out of the test.
    let client = Client::builder().tls_danger_accept_invalid_certs(true);
    let client = client.no_proxy().resolve(HOST, address).tls_info(true);
    let client = client.build().unwrap();
    let url = format!("https://{HOST}:{}/", address.port());
    let shown = async || {
        let response = client.get(&url).send().await.ok()?;
        let tls = response.extensions().get::<TlsInfo>()?;
        Some(tls.peer_certificate()? == &stored[..])
    };
    eventually_eq("whether the stored certificate is shown", shown, Some(true)).await;
}

/// Waits until the proxy answers the challenge in `record`.
pub async fn wait_for_challenge(tagway: &Tagway, record: &Value) {
    let field = |name| record["value"][name].as_str().unwrap();
    let url = format!("{HOST}/.well-known/acme-challenge/{}", field("token"));
    let answer = async || tagway.get(&url).reply().await.body;
    eventually_eq("the challenge's answer", answer, field("answer")).await;
}
