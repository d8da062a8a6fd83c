//! Errors in words for an operator.

/// The innermost error, which names what went wrong. The outer ones only say where.
pub(crate) fn root_cause(error: &dyn std::error::Error) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}
