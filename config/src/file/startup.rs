//! Merges the flags and the file into the settings that take a restart to change.

use std::net::SocketAddr;
use std::time::Duration;

use super::{ConfigFile, FileError, is_http_url, merged_list};
use crate::{Listener, LogSettings, Overrides, Secret, StartupSettings, Switch, acme, check_name};

impl ConfigFile {
    pub(super) fn startup(&self, flags: &Overrides) -> Result<StartupSettings, FileError> {
        let admin = self.admin()?;
        let consul_connections = self.consul_connections()?;
        let listen = if flags.listen.is_empty() {
            &self.listen.0
        } else {
            &flags.listen
        };
        let listen_tls = flags.listen_tls.as_ref().unwrap_or(&self.listen_tls.0);
        let listen_tcp = flags.listen_tcp.as_ref().unwrap_or(&self.listen_tcp.0);
        let listen_udp = flags.listen_udp.as_ref().unwrap_or(&self.listen_udp.0);
        let kv_prefix = flags.kv_prefix.as_ref().or(self.kv_prefix.as_ref());
        let kv_prefix = kv_prefix.map_or("tagway/", |prefix| prefix.trim());
        let secret_prefix = flags
            .secret_prefix
            .as_deref()
            .or(self.secret_prefix.as_deref());
        let register_as = flags.register_as.as_ref().or(self.register_as.as_ref());
        let register_as = register_as.map(|name| name.trim().to_owned());
        register_as.as_deref().map(check_name).transpose()?;
        let otlp_endpoint = flags.otlp_endpoint.as_ref().or(self.otlp_endpoint.as_ref());
        let mut listen = listen.clone();
        let lists_all_ports = (self.traefik.has_entry_points() || !self.fabio.default_listener)
            && !(listen_tls.is_empty() && listen_tcp.is_empty() && listen_udp.is_empty());
        if listen.is_empty() && !lists_all_ports {
            listen.push("0.0.0.0:8080".parse()?);
        }
        let http3 = flags.http3.unwrap_or(self.http3);
        if http3 && listen_tls.is_empty() {
            let cause = "--http3 (http3 in the file) needs a TLS listener: add one with --listen-tls, as in --listen-tls :443";
            return Err(cause.to_owned().into());
        }
        Ok(StartupSettings {
            listeners: name_listeners(listen, listen_tls, listen_tcp, listen_udp)?,
            admin: flags.admin.unwrap_or(admin),
            consul: flags
                .consul
                .clone()
                .or(self.consul.clone())
                .unwrap_or(Switch::Off),
            connect: crate::connect::service_name(flags.connect.as_ref(), self.connect.as_ref())?,
            consul_connections,
            consul_api: self.consul_api.clone(),
            nomad_api: self.nomad_api.clone(),
            consul_tagged_address: merged_list(
                flags.consul_tagged_address.as_slice(),
                self.consul_tagged_address.as_slice(),
            )
            .pop(),
            nomad: flags
                .nomad
                .clone()
                .or(self.nomad.clone())
                .unwrap_or(Switch::Off),
            nomad_namespaces: merged_list(&flags.nomad_namespaces, &self.nomad_namespaces.0),
            datacenter: merged_list(flags.datacenter.as_slice(), self.datacenter.as_slice()).pop(),
            nomad_datacenter: merged_list(flags.nomad_datacenter.as_slice(), &[]).pop(),
            failover: merged_list(&flags.failover, &self.failover.0),
            kv_prefix: kv_prefix.to_owned(),
            secret_prefix: acme::secret_prefix(secret_prefix, kv_prefix)?,
            state_dir: flags.state_dir.clone().or(self.state_dir.clone()),
            threads: flags.threads.or(self.threads),
            reuse_port: flags.reuse_port.unwrap_or(self.reuse_port),
            http3,
            register_as,
            log: self.log(flags),
            otlp_endpoint: otlp_endpoint.cloned().map(collector).transpose()?,
            hold_grace: self
                .hold_grace
                .map_or(Duration::from_secs(120), |value| value.0),
        })
    }

    fn admin(&self) -> Result<SocketAddr, FileError> {
        match &self.admin {
            Some(text) => {
                Listener::parse_address(text.get_ref()).map_err(|cause| FileError::at(text, cause))
            }
            None => Ok(SocketAddr::from(([127, 0, 0, 1], 9900))),
        }
    }

    fn consul_connections(&self) -> Result<usize, FileError> {
        match &self.consul_connections {
            Some(count) if *count.get_ref() < 16 => Err(FileError::at(
                count,
                "consul_connections must be at least 16",
            )),
            Some(count) => Ok(*count.get_ref()),
            None => Ok(64),
        }
    }

    fn log(&self, flags: &Overrides) -> LogSettings {
        let access = flags.access_log.clone().or(self.access_log.clone());
        LogSettings {
            format: flags.log_format.unwrap_or(self.log_format),
            access: access.filter(|path| !path.as_os_str().is_empty()),
            access_format: flags.access_log_format.unwrap_or(self.access_log_format),
            access_query: self.access_log_query,
        }
    }
}

fn collector(url: Secret) -> Result<Secret, String> {
    if is_http_url(&url) {
        Ok(url)
    } else {
        Err("--otlp-endpoint (otlp_endpoint in the file) must be an http:// or https:// URL, such as http://localhost:4318".into())
    }
}

/// Joins the listeners of all kinds, and names the unnamed ones: `web`, `web2` and so on, and
/// likewise `websecure` for TLS, `tcp` for TCP and `udp` for UDP.
fn name_listeners(
    mut listeners: Vec<Listener>,
    secure: &[Listener],
    tcp: &[Listener],
    udp: &[Listener],
) -> Result<Vec<Listener>, String> {
    listeners.extend(secure.iter().map(|l| Listener {
        tls: true,
        ..l.clone()
    }));
    listeners.extend(tcp.iter().map(|l| Listener {
        tcp: true,
        ..l.clone()
    }));
    listeners.extend(udp.iter().map(|l| Listener {
        udp: true,
        ..l.clone()
    }));
    let taken: Vec<_> = listeners.iter().map(|l| l.name.clone()).collect();
    for (flag, stem) in [
        ("--listen", "web"),
        ("--listen-tls", "websecure"),
        ("--listen-tcp", "tcp"),
        ("--listen-udp", "udp"),
    ] {
        let numbered = (2..).map(|number| format!("{stem}{number}"));
        let free = std::iter::once(stem.to_owned()).chain(numbered);
        let unnamed = listeners
            .iter_mut()
            .filter(|l| l.name.is_empty() && l.flag() == flag);
        for (listener, name) in unnamed.zip(free.filter(|name| !taken.contains(name))) {
            listener.name = name;
        }
    }
    for (index, listener) in listeners.iter().enumerate() {
        if listeners[..index].iter().any(|l| l.name == listener.name) {
            return Err(format!("two listeners are named {:?}", listener.name));
        }
    }
    Ok(listeners)
}
