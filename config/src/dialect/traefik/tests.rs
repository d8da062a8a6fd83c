//! Tags in, routes out.
