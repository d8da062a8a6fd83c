//! The `grpc_web` filter. It answers CORS preflights and turns the head of a gRPC-Web call into that
//! of a gRPC call. `http/grpc_web.rs` converts the bodies.

use http::{Method, StatusCode, header};
use tagway_config::GrpcWebFilter;
use tagway_wire::{RequestHead, ResponseHead, name};

use super::{Filter, FilterContext, FilterResult, ForwardContext, Next, ResponseContext};
use crate::reply::{LocalReply, ProxyError};

const PREFLIGHT_MAX_AGE: &str = "600";

/// The two forms of gRPC-Web.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GrpcWebFormat {
    Binary,
    /// Both bodies are in base64.
    Text,
}

impl GrpcWebFormat {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Binary => "application/grpc-web",
            Self::Text => "application/grpc-web-text",
        }
    }

    /// The format of a gRPC-Web call, and what follows it in `Content-Type`, such as `+proto`.
    fn of(request: &RequestHead) -> Option<(Self, &str)> {
        if request.method != Method::POST {
            return None;
        }
        let content_type = request.headers.get_str(name::CONTENT_TYPE)?;
        [Self::Text, Self::Binary].into_iter().find_map(|format| {
            let (start, rest) = content_type.split_at_checked(format.media_type().len())?;
            let is_format = start.eq_ignore_ascii_case(format.media_type());
            is_format.then_some((format, rest))
        })
    }
}

fn is_preflight(request: &RequestHead) -> bool {
    let asked = &header::ACCESS_CONTROL_REQUEST_HEADERS;
    request.method == Method::OPTIONS && request.headers.lists(asked, "x-grpc-web")
}

/// Lets the request's origin read the response, if it is listed. Returns whether it is.
fn allow_origin(origins: &[String], request: &RequestHead, response: &mut ResponseHead) -> bool {
    let headers = &mut response.headers;
    headers.append("Vary", "Origin");
    let Some(origin) = request.headers.get_str(&header::ORIGIN) else {
        return false;
    };
    let is_listed = origins.iter().any(|it| it == "*" || it == origin);
    if is_listed {
        headers.set("Access-Control-Allow-Origin", origin);
        headers.set("Access-Control-Allow-Credentials", "true");
    }
    is_listed
}

fn preflight_reply(origins: &[String], request: &RequestHead) -> LocalReply {
    let mut reply = LocalReply::new(StatusCode::OK);
    let is_allowed = allow_origin(origins, request, &mut reply.head);
    let headers = &mut reply.head.headers;
    headers.append("Vary", "Access-Control-Request-Method");
    headers.append("Vary", "Access-Control-Request-Headers");
    if is_allowed {
        for asked in request.headers.get_all("Access-Control-Request-Headers") {
            headers.append("Access-Control-Allow-Headers", asked);
        }
        headers.set("Access-Control-Allow-Methods", "POST");
        headers.set("Access-Control-Max-Age", PREFLIGHT_MAX_AGE);
    }
    reply
}

impl Filter for GrpcWebFilter {
    fn on_request<'a>(&'a self, context: FilterContext<'a>) -> FilterResult<'a> {
        if is_preflight(context.request) {
            return Err(preflight_reply(&self.origins, context.request));
        }
        let format = GrpcWebFormat::of(context.request).map(|(format, _)| format);
        context.chain.directives.grpc_web = format;
        Ok(Next::Pass)
    }

    fn on_forward(&self, context: &mut ForwardContext<'_>) -> Result<(), ProxyError> {
        let Some((format, suffix)) = GrpcWebFormat::of(context.request) else {
            return Ok(());
        };
        let content_type = format!("application/grpc{suffix}");
        let headers = &mut context.request.headers;
        headers.set(name::CONTENT_TYPE, content_type);
        headers.set(name::TE, "trailers");
        if format == GrpcWebFormat::Text {
            headers.remove(name::CONTENT_LENGTH);
        }
        Ok(())
    }

    fn on_response(&self, context: &ResponseContext<'_>, response: &mut ResponseHead) {
        let is_call = GrpcWebFormat::of(context.request).is_some();
        if !is_call || !allow_origin(&self.origins, context.request, response) {
            return;
        }
        // A call's metadata is in its headers, and a page can read only those that are exposed.
        let mut exposed = b"grpc-status, grpc-message".to_vec();
        for (name, _) in response.headers.iter() {
            exposed.extend_from_slice(b", ");
            exposed.extend_from_slice(name.as_bytes());
        }
        let headers = &mut response.headers;
        headers.set("Access-Control-Expose-Headers", exposed);
    }
}
