//! The `client_cert` filter, which passes the client's certificate to the instance in the headers
//! and the format that Traefik uses.

use std::net::IpAddr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderName;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::CertificateDer;
use tagway_config::ClientCertFilter;
use x509_parser::certificate::X509Certificate;
use x509_parser::extensions::GeneralName;
use x509_parser::x509::X509Name;

use super::{Filter, FilterContext, FilterResult, Next};

const PEM_HEADER: &str = "x-forwarded-tls-client-cert";
const INFO_HEADER: &str = "x-forwarded-tls-client-cert-info";
/// The bytes to escape in a query. A space stays, and then becomes `+`.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b' ');
/// The parts of a distinguished name, in the order of the header: the field, its label and its OID.
const NAME_PARTS: [(&str, &str, &str); 8] = [
    ("domain_component", "DC", "0.9.2342.19200300.100.1.25"),
    ("country", "C", "2.5.4.6"),
    ("province", "ST", "2.5.4.8"),
    ("locality", "L", "2.5.4.7"),
    ("organization", "O", "2.5.4.10"),
    ("organizational_unit", "OU", "2.5.4.11"),
    ("serial_number", "SN", "2.5.4.5"),
    ("common_name", "CN", "2.5.4.3"),
];

pub struct ClientCert(pub ClientCertFilter);

impl Filter for ClientCert {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        let session = context.client.peer.tls.as_ref();
        let chain = session.map(|session| session.client_chain.as_slice());
        let chain = chain.unwrap_or_default();
        // With no certificate a header has no value, which removes any that the request brought.
        let mut set = |name: &'static str, value: String| {
            let values = (!chain.is_empty()).then(|| value.into_bytes());
            let header = (HeaderName::from_static(name), Vec::from_iter(values));
            context.chain.identity.push(header);
        };
        if self.0.pem {
            let encoded: Vec<_> = chain.iter().map(|der| STANDARD.encode(der)).collect();
            set(PEM_HEADER, encoded.join(","));
        }
        if !self.0.info.is_empty() {
            let infos: Vec<_> = chain.iter().map(|der| self.info(der)).collect();
            let escaped = utf8_percent_encode(&infos.join(","), ESCAPED).to_string();
            set(INFO_HEADER, escaped.replace(' ', "+"));
        }
        Ok(Next::Pass)
    }
}

impl ClientCert {
    /// The listed fields of one certificate, as `Subject="CN=ann";NA="4102444800"`.
    fn info(&self, der: &CertificateDer<'_>) -> String {
        let Ok((_, certificate)) = x509_parser::parse_x509_certificate(der) else {
            return String::new();
        };
        let validity = certificate.validity();
        let if_listed = |field: &str, value: String| self.0.sends(field).then_some(value);
        let begins = validity.not_before.timestamp().to_string();
        let expires = validity.not_after.timestamp().to_string();
        let serial = certificate.tbs_certificate.serial.to_string();
        let fields = [
            ("Subject", Some(self.name("subject", certificate.subject()))),
            ("Issuer", Some(self.name("issuer", certificate.issuer()))),
            ("SerialNumber", if_listed("serial_number", serial)),
            ("NB", if_listed("not_before", begins)),
            ("NA", if_listed("not_after", expires)),
            ("SAN", if_listed("sans", alternative_names(&certificate))),
        ];
        let written = fields.into_iter().filter_map(|(label, value)| {
            let value = value.filter(|value| !value.is_empty())?;
            Some(format!("{label}=\"{value}\""))
        });
        written.collect::<Vec<_>>().join(";")
    }

    /// The listed parts of a distinguished name. `role` is `subject` or `issuer`.
    fn name(&self, role: &str, name: &X509Name<'_>) -> String {
        let mut parts = Vec::new();
        for (field, label, oid) in NAME_PARTS {
            if !self.0.sends(&format!("{role}.{field}")) {
                continue;
            }
            let mut values: Vec<_> = name
                .iter_attributes()
                .filter(|attribute| attribute.attr_type().to_id_string() == oid)
                .map(|attribute| String::from_utf8_lossy(attribute.attr_value().data))
                .filter(|value| !value.is_empty())
                .collect();
            // A name has one common name and one serial number: the last that it lists.
            if matches!(label, "CN" | "SN") {
                values = Vec::from_iter(values.pop());
            }
            parts.extend(values.iter().map(|value| format!("{label}={value}")));
        }
        parts.join(",")
    }
}

/// The alternative names: first the hosts, then email addresses, IP addresses and URIs.
fn alternative_names(certificate: &X509Certificate<'_>) -> String {
    let Ok(Some(extension)) = certificate.subject_alternative_name() else {
        return String::new();
    };
    let ranked = |name: &GeneralName<'_>| match name {
        GeneralName::DNSName(host) => Some((0, host.to_string())),
        GeneralName::RFC822Name(email) => Some((1, email.to_string())),
        GeneralName::IPAddress(bytes) => Some((2, ip_address(bytes)?.to_string())),
        GeneralName::URI(uri) => Some((3, uri.to_string())),
        _ => None,
    };
    let names = extension.value.general_names.iter();
    let mut names: Vec<(u8, String)> = names.filter_map(ranked).collect();
    names.sort_by_key(|(rank, _)| *rank);
    let names: Vec<_> = names.into_iter().map(|(_, name)| name).collect();
    names.join(",")
}

fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    let address = v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    Some(address.ok()?.to_canonical())
}
