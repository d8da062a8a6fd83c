//! The handlers that list the certificates, and that have one renewed on every replica.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tagway_engine::routing::normalize_host;
use tagway_engine::tls::now;
use utoipa::{IntoParams, ToSchema};

use super::{Admin, ApiError, Caller, Shared};
use crate::audit::{AuditEntry, AuditKind};
use crate::certs::{CertSource, CertStatus, Usage, format_unix_time};

const ACTION: &str = "renew-certificate";

/// A certificate that tagway has, or is trying to get. Times are in RFC 3339 format.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct CertificateView {
    /// The name that it has in the expiry metric.
    pub name: String,
    pub source: CertSource,
    pub state: CertificateState,
    /// The names that it is served for.
    pub hosts: Vec<String>,
    /// The services whose routes rely on it.
    pub services: Vec<String>,
    /// The serial number in hexadecimal, or null while there is no certificate.
    pub serial: Option<String>,
    pub expires: Option<String>,
    /// When tagway next tries to replace it.
    pub renews: Option<String>,
    /// Whether tagway can replace it on request.
    pub renewable: bool,
    /// Why the last attempt to load, obtain or renew it failed.
    pub last_error: Option<String>,
}

/// How a certificate is doing.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum CertificateState {
    /// A renewal was requested, and its first attempt has not ended.
    Renewing,
    /// It was issued for a host that no longer needs it, and is left to expire.
    Unused,
    Expired,
    /// The last attempt to load, obtain or renew it failed.
    Failing,
    /// It has not been issued yet.
    Pending,
    /// It expires soon, and no renewal is planned before then.
    Expiring,
    Valid,
}

impl CertificateState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Renewing => "renewing",
            Self::Unused => "unused",
            Self::Expired => "expired",
            Self::Failing => "failing",
            Self::Pending => "pending",
            Self::Expiring => "expiring",
            Self::Valid => "valid",
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct CertificateHost {
    /// A host or wildcard that the certificate covers, in any letter case, or the certificate's name.
    #[param(example = "shop.example.com")]
    host: String,
}

/// Every certificate, with its source, names, expiry and last error
#[utoipa::path(get, path = "/v1/certificates", tag = "reads", responses(
    (status = 200, description = "As this replica sees it now", body = Vec<CertificateView>),
))]
pub async fn certificates(State(admin): Shared, caller: Caller) -> Json<Vec<CertificateView>> {
    let usage = admin.certificate_usage();
    let is_visible = |index: &usize| {
        caller.sees_everything()
            || usage
                .services(*index)
                .iter()
                .any(|it| caller.is_allowed(it))
    };
    let visible = (0..usage.certificates.len()).filter(is_visible);
    let views = visible.map(|index| admin.certificate_view(&caller, &usage, index));
    Json(views.collect())
}

/// Have every replica replace a host's certificate
///
/// The renewal goes on after the response. It has succeeded once the certificate has another `serial`.
#[utoipa::path(
    post, path = "/v1/certificates/{host}/renew", tag = "certificates", params(CertificateHost),
    responses(
        (status = 202, description = "The request is stored", body = CertificateView),
        (status = 404, description = "No certificate covers the host"),
        (status = 409, description = "tagway does not renew this certificate"),
        (status = 503, description = "The shared store did not take the request"),
    ),
)]
pub async fn renew_certificate(
    State(admin): Shared,
    caller: Caller,
    Path(path): Path<CertificateHost>,
) -> Result<(StatusCode, Json<CertificateView>), ApiError> {
    let usage = admin.certificate_usage();
    let index = find(&usage, path.host.trim())?;
    let (status, services) = (&usage.certificates[index], usage.services(index));
    let is_own = !services.is_empty() && services.iter().all(|it| caller.is_allowed(it));
    if caller.services.is_some() && !is_own {
        let cause = format!(
            "the token {:?} may renew only a certificate that serves its own services and no others, and {:?} is not one",
            caller.name, status.name
        );
        return Err(ApiError::new(StatusCode::FORBIDDEN, cause));
    }
    if !status.is_renewable() {
        return Err(ApiError::new(StatusCode::CONFLICT, why_not(status)));
    }
    let requested = admin.renewals.request(status).await;
    requested.map_err(|cause| {
        let cause = tagway_config::mask(&cause.to_string());
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause)
    })?;
    let view = admin.certificate_view(&caller, &usage, index);
    admin.record_renewal(&caller, &view).await;
    Ok((StatusCode::ACCEPTED, Json(view)))
}

/// Finds a certificate by a host that it covers, or else by its name.
fn find(usage: &Usage, typed: &str) -> Result<usize, ApiError> {
    let by_name = || usage.certificates.iter().position(|it| it.name == typed);
    let found = usage.position_for(&normalize_host(typed)).or_else(by_name);
    found.ok_or_else(|| {
        ApiError::not_found(format!(
            "no certificate covers {typed:?}; `tagway certs` lists them. To get one, give the host a route on a TLS listener, within the `domains` of [acme] or [vault]"
        ))
    })
}

/// Says why tagway does not renew a certificate, and what to do instead.
fn why_not(status: &CertStatus) -> String {
    let reason = match status.source {
        CertSource::File => {
            "comes from a file: replace the file on each replica, and tagway uses it within seconds"
        }
        CertSource::VaultKv => {
            "comes from Vault's KV store: write a new one there, and every replica picks it up"
        }
        CertSource::Connect => "comes from Consul, which renews it by itself",
        CertSource::Acme | CertSource::VaultPki => {
            "is not one that tagway keeps renewed: first give its host a route of its own on a TLS listener, within `domains`"
        }
    };
    format!("the certificate {:?} {reason}", status.name)
}

impl Admin {
    fn certificate_usage(&self) -> Usage {
        Usage::new(self.inventory.list(), &self.snapshots.load())
    }

    fn certificate_view(&self, caller: &Caller, usage: &Usage, index: usize) -> CertificateView {
        let status = &usage.certificates[index];
        let services = usage.services(index).iter();
        let services = services.filter(|it| !it.is_empty() && caller.may_see(it));
        CertificateView {
            name: status.name.clone(),
            source: status.source,
            state: self.certificate_state(status, usage.is_in_use(index)),
            hosts: status.hosts.clone(),
            services: services.map(ToString::to_string).collect(),
            serial: status.serial.clone(),
            expires: status.expires.map(format_unix_time),
            renews: status.renews.map(format_unix_time),
            renewable: status.is_renewable(),
            last_error: status.last_error.as_deref().map(tagway_config::mask),
        }
    }

    fn certificate_state(&self, status: &CertStatus, is_in_use: bool) -> CertificateState {
        let (request, now) = (self.renewals.requested_at_for_status(status), now());
        if request.is_some() && request != status.attempted_request && status.is_renewable() {
            CertificateState::Renewing
        } else if !is_in_use {
            CertificateState::Unused
        } else if status.expires.is_some_and(|expires| expires < now) {
            CertificateState::Expired
        } else if status.last_error.is_some() {
            CertificateState::Failing
        } else if status.serial.is_none() {
            CertificateState::Pending
        } else if status.is_running_out(now) && status.renews.is_none_or(|renews| renews < now) {
            CertificateState::Expiring
        } else {
            CertificateState::Valid
        }
    }

    /// The entry belongs to a service only if no other service relies on the certificate.
    async fn record_renewal(&self, caller: &Caller, certificate: &CertificateView) {
        let service = match certificate.services.as_slice() {
            [only] => only.as_str(),
            _ => "",
        };
        let name = &certificate.name;
        self.record_write(caller, ACTION, service, name.clone());
        let mut entry = AuditEntry::new(AuditKind::Write, service, ACTION, &caller.name);
        entry.message = format!("{} asked to renew the certificate {name}.", caller.title());
        entry.detail.clone_from(name);
        entry.old.clone_from(&certificate.serial);
        entry.client = Some(caller.address.to_string());
        self.audit.add(entry);
        self.audit.wait_until_stored().await;
    }
}
