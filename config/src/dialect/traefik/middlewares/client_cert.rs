//! Reads Traefik's `passtlsclientcert` middleware.

use super::FieldReader;
use crate::filter::client_cert::INFO_FIELDS;
use crate::{ClientCertFilter, FilterDefinition};

pub fn read(fields: &mut FieldReader<'_>) -> Result<Vec<FilterDefinition>, String> {
    // A table with nothing in it asks for nothing.
    for table in ["", "info", "info.subject", "info.issuer"] {
        fields.text(table);
    }
    let mut filter = ClientCertFilter {
        pem: fields.flag("pem")?,
        info: Vec::new(),
    };
    for field in INFO_FIELDS {
        if fields.flag(&format!("info.{}", field.replace('_', "")))? {
            filter.info.push(field.to_owned());
        }
    }
    Ok(vec![FilterDefinition::ClientCert(filter)])
}
