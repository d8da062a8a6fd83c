//! Reads the certificates in a folder of Vault's KV store, in version 1 or 2.
//!
//! The layout is Fabio's: each secret has the fields `cert` and `key`.

use std::collections::BTreeMap;

use futures::{StreamExt, stream};
use reqwest::StatusCode;
use serde_json::Value;

use super::connection::{Call, VaultError};
use super::{Vault, VaultPair};

const PARALLEL_READS: usize = 8;
/// The most secrets and subfolders that one folder may hold, at any depth.
const MAX_ENTRIES: usize = 10_000;

/// The paths in the API for one folder. Both end with a slash.
struct Folder {
    list_path: String,
    read_path: String,
    is_versioned: bool,
}

impl Vault {
    /// Reads every secret under `path`, by its name within the folder. A secret that cannot be read
    /// has an error, and so has a subfolder that cannot be listed, whose name ends with a slash. A
    /// missing field is empty.
    pub async fn read_certificates(
        &self,
        path: &str,
    ) -> Result<BTreeMap<String, Result<VaultPair, VaultError>>, VaultError> {
        let folder = self.locate(path).await?;
        let mut found = BTreeMap::new();
        let mut reads = Vec::new();
        let mut entries = self.list(&folder, "").await?;
        let mut count = 0;
        while let Some(name) = entries.pop() {
            count += 1;
            if count + entries.len() > MAX_ENTRIES {
                return Err(VaultError::malformed(format!(
                    "it lists more than the limit of {MAX_ENTRIES} secrets"
                )));
            }
            if !name.ends_with('/') {
                reads.push(self.read(&folder, name));
                continue;
            }
            match self.list(&folder, &name).await {
                Ok(children) => entries.extend(children),
                Err(error) if error.is_outage() => return Err(error),
                Err(error) => {
                    found.insert(name, Err(error));
                }
            }
        }
        let mut reads = stream::iter(reads).buffer_unordered(PARALLEL_READS);
        while let Some((name, read)) = reads.next().await {
            match read.transpose() {
                Some(Err(error)) if error.is_outage() => return Err(error),
                Some(pair) => {
                    found.insert(name, pair);
                }
                // In version 2, a deleted secret stays listed.
                None => {}
            }
        }
        Ok(found)
    }

    /// Asks for the mount on every read, since a mount can be upgraded to version 2 in place.
    async fn locate(&self, path: &str) -> Result<Folder, VaultError> {
        let call = Call::get(&format!("sys/internal/ui/mounts/{path}"));
        let mount = match self.send(&call).await {
            Err(error) if error.has_status(StatusCode::NOT_FOUND) => Value::Null,
            result => result?,
        };
        let path = format!("{path}/");
        if mount["data"]["options"]["version"] != "2" {
            return Ok(Folder {
                list_path: path.clone(),
                read_path: path,
                is_versioned: false,
            });
        }
        let mount = mount["data"]["path"]
            .as_str()
            .filter(|it| it.ends_with('/'));
        let Some((mount, rest)) = mount.and_then(|it| Some((it, path.strip_prefix(it)?))) else {
            return Err(VaultError::malformed(
                "the path does not begin with its mount",
            ));
        };
        Ok(Folder {
            list_path: format!("{mount}metadata/{rest}"),
            read_path: format!("{mount}data/{rest}"),
            is_versioned: true,
        })
    }

    /// The names in a subfolder, each with the subfolder before it.
    async fn list(&self, folder: &Folder, subfolder: &str) -> Result<Vec<String>, VaultError> {
        let call = Call::list(&format!("{}{subfolder}", folder.list_path));
        let response = self.send(&call).await?;
        if response.is_null() {
            return Ok(Vec::new());
        }
        let keys = response["data"]["keys"].as_array();
        let keys = keys.ok_or_else(|| VaultError::malformed("it is not a list of secrets"))?;
        let names = keys.iter().filter_map(Value::as_str);
        Ok(names.map(|name| format!("{subfolder}{name}")).collect())
    }

    /// Returns `name`, with `None` if the secret has been deleted.
    async fn read(
        &self,
        folder: &Folder,
        name: String,
    ) -> (String, Result<Option<VaultPair>, VaultError>) {
        let call = Call::get(&format!("{}{name}", folder.read_path));
        let pair = self.send(&call).await.map(|response| {
            let mut fields = &response["data"];
            if folder.is_versioned {
                fields = &fields["data"];
            }
            (!response.is_null()).then(|| VaultPair {
                chain: field(fields, "cert"),
                key: field(fields, "key"),
            })
        });
        (name, pair)
    }
}

/// The text of a field, whose name may be in any letter case.
fn field(fields: &Value, name: &str) -> String {
    let mut all = fields.as_object().into_iter().flatten();
    let similar = all.find(|(key, _)| key.trim().eq_ignore_ascii_case(name));
    let value = fields.get(name).or(similar.map(|(_, value)| value));
    let text = value.and_then(Value::as_str).unwrap_or_default();
    text.trim_start_matches('\u{feff}').trim().to_owned()
}
