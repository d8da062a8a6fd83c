//! Access to local files: atomic writes in the state folder, and watches for edits.
//! The feed, the stores and the registry all keep their state through these.

pub(crate) mod file_watch;
pub(crate) mod state_file;
