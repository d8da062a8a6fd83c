//! Adds or removes one TXT record by a dynamic update (RFC 2136), signed with TSIG (RFC 8945).
//!
//! An update names the record's value, so the other values at its name stay.

use anyhow::{Context, bail};
use hickory_proto::op::{Message, OpCode, Query, ResponseCode, UpdateMessage};
use hickory_proto::rr::rdata::TXT;
use hickory_proto::rr::rdata::tsig::{TsigAlgorithm, TsigError};
use hickory_proto::rr::{DNSClass, Name, RData, Record, RecordType, TSigner};
use tagway_config::{Rfc2136, TsigKey};
use tagway_discovery::dns::{Server, mnemonic};
use tagway_engine::tls::now;

use super::lookup::zone_on;
use super::{Action, TxtRecord};

/// By how many seconds the server's clock may differ. RFC 8945 recommends this value.
const FUDGE: u16 = 300;

pub async fn update(settings: &Rfc2136, action: Action, record: &TxtRecord) -> anyhow::Result<()> {
    let server = Server::resolve(&settings.nameserver).await?;
    let name = record.dns_name()?;
    let zone = match &settings.zone {
        Some(zone) => Name::from_ascii(format!("{zone}."))?,
        None => zone_on(&server, &name).await?,
    };
    let text = TXT::try_new([record.value.as_bytes()].into_iter())?;
    let mut change = Record::from_rdata(name, settings.ttl, RData::TXT(text));
    if action == Action::Cleanup {
        change.dns_class = DNSClass::NONE;
        change.ttl = 0;
    }
    let mut request = Message::query();
    request.metadata.op_code = OpCode::Update;
    request.metadata.recursion_desired = false;
    request.add_zone(Query::query(zone.clone(), RecordType::SOA));
    request.add_update(change);
    let verifier = match &settings.tsig {
        Some(key) => request.finalize(&signer(key)?, now().cast_unsigned())?,
        None => None,
    };

    let reply = server.exchange(&request).await?;
    if reply.message.metadata.response_code != ResponseCode::NoError {
        let refusal = describe_refusal(&reply.message, settings, &zone);
        bail!("{server} answers {refusal}");
    }
    if let Some(mut verifier) = verifier {
        let verified = verifier.verify(&reply.bytes);
        verified.with_context(|| format!("the answer of {server} is not signed with the key"))?;
    }
    Ok(())
}

fn signer(key: &TsigKey) -> anyhow::Result<TSigner> {
    let algorithm = TsigAlgorithm::from_name(Name::from_ascii(key.algorithm)?);
    let name = Name::from_ascii(&key.name)?;
    Ok(TSigner::new(key.reveal(), algorithm, name, FUDGE)?)
}

/// Returns the server's code, with what to do about it.
fn describe_refusal(reply: &Message, settings: &Rfc2136, zone: &Name) -> String {
    let code = reply.metadata.response_code;
    let tsig_error = reply.signature().and_then(|it| it.data.error.as_ref());
    let sender = if settings.tsig.is_some() {
        "this TSIG key"
    } else {
        "this address, without a TSIG key,"
    };
    let advice = match (tsig_error, code) {
        (Some(TsigError::BadSig), _) => {
            "BADSIG: the TSIG secret is not the one that it has for tsig_key".to_owned()
        }
        (Some(TsigError::BadKey), _) => format!(
            "BADKEY: it has no TSIG key with this tsig_key and tsig_algorithm that may update {zone}"
        ),
        (Some(TsigError::BadTime), _) => {
            format!("BADTIME: its clock and this machine's differ by more than {FUDGE} seconds")
        }
        (_, ResponseCode::NotAuth) => {
            format!("it does not serve the zone {zone}, or does not let {sender} update it")
        }
        (_, ResponseCode::Refused) => format!("it does not let {sender} update the zone {zone}"),
        (_, ResponseCode::NotZone) => format!("the record lies outside the zone {zone}"),
        _ => format!("it did not update the zone {zone}"),
    };
    format!("{}: {advice}", mnemonic(code))
}

#[cfg(test)]
mod tests {
    use hickory_proto::rr::rdata::tsig::{TSIG, make_tsig_record};
    use tagway_config::{Config, DnsProvider, Overrides};

    use super::*;

    /// A server in the tests has the same clock as tagway, and so never answers BADTIME.
    #[test]
    fn a_refusal_for_the_time_names_the_clock() {
        let table = "listen_tls = '127.0.0.1:0'\n[acme]\naccept_terms = true\n\
                     wildcards = '*.shop.test'\ndns.rfc2136.nameserver = '127.0.0.1'";
        let config = Config::parse("", table, &Overrides::default()).unwrap();
        let DnsProvider::Rfc2136(settings) = config.acme.unwrap().dns.unwrap().provider else {
            panic!("another provider");
        };
        let (algorithm, error) = (TsigAlgorithm::HmacSha256, Some(TsigError::BadTime));
        let tsig = TSIG::new(algorithm, 0, FUDGE, Vec::new(), 1, error, Vec::new());
        let mut reply = Message::error_msg(1, OpCode::Update, ResponseCode::NotAuth);
        reply.set_signature(Box::new(make_tsig_record(Name::root(), tsig)));
        let refusal = describe_refusal(&reply, &settings, &Name::root());
        assert!(
            refusal.starts_with("NOTAUTH: BADTIME: its clock"),
            "{refusal}"
        );
    }
}
