//! Translates one set of Traefik's TLS options to a `[tls.options.NAME]` table.
//!
//! Options may ask for client certificates, so a set that cannot be understood in full is shut.

use toml::{Table, Value};

use super::{text, texts};
use crate::TlsOptions;
use crate::foreign::{Node, Translation};
use crate::tls::options::CIPHER_SUITES;

/// The keys that cannot let a client in, and what happens without them.
const HARMLESS: [(&str, &str); 2] = [
    (
        "preferServerCipherSuites",
        "the client's order of cipher suites decides",
    ),
    ("disableSessionTickets", "sessions can still be resumed"),
];
/// The suites of TLS 1.3, which neither proxy lets anyone turn off.
const ALWAYS_ON: [&str; 4] = [
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
    "TLS_FALLBACK_SCSV",
];
/// Parts of the names of the suites that Traefik has and tagway lacks.
const WEAK: [&str; 3] = ["TLS_RSA_WITH_", "_CBC_", "_RC4_"];

/// One set of options that is being translated.
struct Reader<'a> {
    /// The set's key in Traefik's file.
    path: String,
    node: Node,
    table: Table,
    out: &'a mut Translation,
}

/// Why a set cannot be understood.
struct Fault {
    line: usize,
    key: String,
    cause: String,
}

pub(super) fn translate(name: &str, node: Node, out: &mut Translation) {
    let path = format!("tls.options.{name}");
    let name = name.trim().to_ascii_lowercase();
    let native = ["tls", "options", name.as_str()];
    if out.get(&native).is_some() {
        let effect = "options of this name are already defined, and those are used";
        return out.unsupported(node.line, &path, effect);
    }
    let mut reader = Reader {
        path,
        node,
        table: Table::new(),
        out: &mut *out,
    };
    let result = reader.read();
    let table = reader.table;
    match result {
        Ok(()) => out.set(&native, table),
        Err(Fault { line, key, cause }) => {
            let effect = if name == TlsOptions::DEFAULT_NAME {
                "every handshake with the default options fails"
            } else {
                "the routers that use these options are shut"
            };
            out.unsupported(line, &key, format!("{cause}, so {effect}"));
            out.set(&["tls", "options", name.as_str(), "shut"], true);
        }
    }
}

impl Reader<'_> {
    fn read(&mut self) -> Result<(), Fault> {
        self.versions()?;
        self.cipher_suites()?;
        self.curves()?;
        self.protocols();
        self.sni_strict()?;
        self.client_auth()?;
        for (key, effect) in HARMLESS {
            if let Some(node) = self.node.take(key) {
                self.note(node.line, key, effect);
            }
        }
        if let Some((key, _, line)) = self.node.leaves().into_iter().next() {
            return Err(self.fault(line, &key, "tagway does not understand the key"));
        }
        let options = Value::Table(self.table.clone()).try_into::<TlsOptions>();
        let options = options.map_err(|error| error.message().to_owned());
        options
            .and_then(|options| options.validate())
            .map_err(|cause| self.fault(self.node.line, "", &cause))
    }

    fn versions(&mut self) -> Result<(), Fault> {
        for (key, native) in [("minVersion", "min_version"), ("maxVersion", "max_version")] {
            let line = self.line(key);
            let Some(written) = text(&mut self.node, key) else {
                continue;
            };
            match written.to_ascii_lowercase().as_str() {
                "versiontls13" => self.set(native, "1.3"),
                "versiontls12" => self.set(native, "1.2"),
                "versiontls10" | "versiontls11" if native == "min_version" => {
                    let effect = "clients that speak only TLS 1.0 or 1.1 cannot connect";
                    let key = format!("{}.{key}", self.path);
                    self.out.unsupported(line, &key, effect);
                }
                _ => {
                    let cause = "the version is neither VersionTLS12 nor VersionTLS13";
                    return Err(self.fault(line, key, cause));
                }
            }
        }
        Ok(())
    }

    fn cipher_suites(&mut self) -> Result<(), Fault> {
        const KEY: &str = "cipherSuites";
        let line = self.line(KEY);
        let listed = texts(&mut self.node, KEY);
        let (mut kept, mut lacking) = (Vec::new(), Vec::new());
        for written in &listed {
            let mut name = written.to_ascii_uppercase();
            if name.ends_with("_POLY1305") {
                name.push_str("_SHA256");
            }
            if CIPHER_SUITES.contains(&name.as_str()) {
                kept.push(name);
            } else if WEAK.iter().any(|part| name.contains(part)) {
                lacking.push(name);
            } else if !ALWAYS_ON.contains(&name.as_str()) {
                return Err(self.fault(line, KEY, &format!("{written:?} is no cipher suite")));
            }
        }
        self.note_lacking(line, KEY, &lacking);
        if !kept.is_empty() {
            self.set("cipher_suites", kept);
        } else if !listed.is_empty() {
            self.note(line, KEY, "no suite is left for TLS 1.2, so it is off");
            self.set("min_version", "1.3");
        }
        Ok(())
    }

    fn curves(&mut self) -> Result<(), Fault> {
        const KEY: &str = "curvePreferences";
        let line = self.line(KEY);
        let (mut kept, mut lacking) = (Vec::new(), Vec::new());
        for written in texts(&mut self.node, KEY) {
            match written.to_ascii_lowercase().as_str() {
                "x25519" => kept.push("X25519"),
                "curvep256" | "secp256r1" => kept.push("secp256r1"),
                "curvep384" | "secp384r1" => kept.push("secp384r1"),
                "curvep521" | "secp521r1" => lacking.push(written),
                name if name.contains("mlkem") => lacking.push(written),
                _ => return Err(self.fault(line, KEY, &format!("{written:?} is no curve"))),
            }
        }
        if kept.is_empty() && !lacking.is_empty() {
            return Err(self.fault(line, KEY, "tagway has none of these curves"));
        }
        self.note_lacking(line, KEY, &lacking);
        if !kept.is_empty() {
            self.set("curves", kept);
        }
        Ok(())
    }

    fn protocols(&mut self) {
        let mut protocols = texts(&mut self.node, "alpnProtocols");
        if !protocols.is_empty() {
            // This one serves only the TLS challenge, which tagway does not answer.
            protocols.retain(|name| name != "acme-tls/1");
            self.set("alpn", protocols);
        }
    }

    fn sni_strict(&mut self) -> Result<(), Fault> {
        const KEY: &str = "sniStrict";
        let line = self.line(KEY);
        let written = text(&mut self.node, KEY).unwrap_or_default();
        match written.to_ascii_lowercase().as_str() {
            "true" | "t" | "1" => self.set("sni_strict", true),
            "false" | "f" | "0" | "" => {}
            _ => return Err(self.fault(line, KEY, "the value is neither true nor false")),
        }
        Ok(())
    }

    fn client_auth(&mut self) -> Result<(), Fault> {
        const KEY: &str = "clientAuth.clientAuthType";
        let line = self.line(KEY);
        let authorities = texts(&mut self.node, "clientAuth.caFiles");
        if !authorities.is_empty() {
            self.set("client_ca", authorities);
        }
        let written = text(&mut self.node, KEY).unwrap_or_default();
        if self.node.get("clientAuth").is_some_and(Node::is_empty) {
            self.node.take("clientAuth");
        }
        let policy = match written.to_ascii_lowercase().as_str() {
            "" => return Ok(()),
            "noclientcert" => "none",
            "requestclientcert" => "request",
            "requireanyclientcert" => "require_any",
            "verifyclientcertifgiven" => "optional",
            "requireandverifyclientcert" => "required",
            _ => return Err(self.fault(line, KEY, &format!("{written:?} is no known type"))),
        };
        self.set("client_auth", policy);
        Ok(())
    }

    fn line(&self, key: &str) -> usize {
        self.node.get(key).unwrap_or(&self.node).line
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.table.insert(key.to_owned(), value.into());
    }

    fn note(&mut self, line: usize, key: &str, effect: &str) {
        let key = format!("{}.{key}", self.path);
        self.out.difference(line, &key, effect);
    }

    fn note_lacking(&mut self, line: usize, key: &str, names: &[String]) {
        if !names.is_empty() {
            let effect = format!("tagway does not offer {}", names.join(", "));
            self.note(line, key, &effect);
        }
    }

    fn fault(&self, line: usize, key: &str, cause: &str) -> Fault {
        let key = format!("{}.{key}", self.path);
        Fault {
            line,
            key: key.trim_end_matches('.').to_owned(),
            cause: cause.to_owned(),
        }
    }
}
