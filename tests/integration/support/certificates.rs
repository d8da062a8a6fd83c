//! The files with which a Consul or Nomad agent serves HTTPS on loopback.

use std::fs;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// Writes `ca.pem`, `agent.pem` and `agent.key`.
pub(super) fn write_certificates(folder: &Path) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority
        .distinguished_name
        .push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let agent = CertificateParams::new(["localhost".into(), "127.0.0.1".into()]).unwrap();
    let agent = agent.signed_by(&key, &authority).unwrap();
    fs::write(folder.join("ca.pem"), authority.pem()).unwrap();
    fs::write(folder.join("agent.pem"), agent.pem()).unwrap();
    fs::write(folder.join("agent.key"), key.serialize_pem()).unwrap();
}
