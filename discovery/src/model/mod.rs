//! The plain data that the rest of the crate passes around: instances, their sources, the
//! selector of services, and policy keys. Nothing here does I/O.

mod failing_check;
mod instance;
mod mesh;
mod policy;
mod policy_versions;
mod selector;
mod source;
mod srv;

pub use self::failing_check::FailingCheck;
pub(crate) use self::instance::allocation_in;
pub use self::instance::{Health, Instance, JobVersion, OwnChecks, Placement, short_id};
pub use self::mesh::MeshPort;
pub(crate) use self::policy::STORED_KEYS;
pub use self::policy::{POLICY_KEYS, PolicyKeys, WriteError};
pub use self::policy_versions::{PolicyScope, PolicyVersions};
pub use self::selector::Selector;
pub(crate) use self::source::ServiceKey;
pub use self::source::{Remote, Source};
pub use self::srv::SrvRecord;
