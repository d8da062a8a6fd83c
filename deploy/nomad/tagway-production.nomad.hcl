# tagway for production: Consul, TLS, a config file, an access log, and updates that close no port.
# See docs/nomad.md. It is tested on Nomad 1.11.
#
#   nomad job run -var 'nodes=["edge-1","edge-2"]' tagway-production.nomad.hcl

variable "nodes" {
  description = "The names of the client nodes that run tagway, as `nomad node status` shows them."
  type        = list(string)
}

variable "binary" {
  description = "Where tagway is installed on each node."
  default     = "/usr/local/bin/tagway"
}

variable "consul" {
  description = "The address of each node's Consul agent. Empty for Nomad's own services only."
  default     = "127.0.0.1:8500"
}

variable "cert_dir" {
  description = "The folder of TLS certificates on each node."
  default     = "/etc/tagway/certs"
}

variable "http_port" {
  description = "The port for HTTP."
  default     = 80
}

variable "https_port" {
  description = "The port for HTTPS."
  default     = 443
}

variable "shutdown_delay" {
  description = "How long whatever is in front needs to stop sending. Above 7s, raise kill_timeout."
  default     = "5s"
}

job "tagway" {
  type = "service"

  # A new replica starts beside each old one. The old ones stop only when all new ones are ready.
  update {
    canary            = 1
    auto_promote      = true
    auto_revert       = true
    min_healthy_time  = "5s"
    healthy_deadline  = "1m"
    progress_deadline = "2m"
  }

  # Nomad places a canary on any node that fits. With one group for each node, the only such node is
  # that of the replica that it replaces.
  dynamic "group" {
    for_each = var.nodes
    labels   = [group.value]

    content {
      constraint {
        attribute = "${node.unique.name}"
        value     = group.value
      }

      network {
        # The old and the new replica share these ports, with --reuse-port.
        port "http" {
          static           = var.http_port
          ignore_collision = true
        }
        port "https" {
          static           = var.https_port
          ignore_collision = true
        }
        # Not shared, so that the check below cannot be answered by the old replica.
        port "admin" {}
      }

      # An edge proxy comes back at once, and is never given up on.
      restart {
        attempts = 5
        interval = "30s"
        delay    = "1s"
        mode     = "delay"
      }

      # Tells operators and Prometheus where the admin API is.
      service {
        name     = "tagway-admin"
        provider = "nomad"
        port     = "admin"

        check {
          type     = "http"
          path     = "/readyz"
          interval = "2s"
          timeout  = "1s"
        }
      }

      task "tagway" {
        driver = "raw_exec"

        # More than shutdown_delay, drain_timeout and the 2s in which WebSockets close. A client
        # caps it at its max_kill_timeout, which is 30s by default.
        kill_timeout = "30s"

        # Sets NOMAD_TOKEN. With no NOMAD_ADDR, tagway uses the task API socket.
        identity {
          env = true
        }

        config {
          command = var.binary
          args = [
            "run",
            "--config=local/tagway.toml",
            "--listen=web=${NOMAD_ADDR_http}",
            "--listen-tls=websecure=${NOMAD_ADDR_https}",
            "--admin=${NOMAD_ADDR_admin}",
            "--state-dir=local/state",
            "--reuse-port",
            # Nomad keeps and rotates standard output: `nomad alloc logs`.
            "--access-log=-",
          ]
        }

        # Add your own settings here. An edit is deployed as a new binary is.
        # Every template needs `once`: Nomad renders the others apart, and that can erase the tokens.
        template {
          destination = "local/tagway.toml"
          once        = true
          data        = <<-EOT
            nomad = true
            %{if var.consul != ""}
            consul = ${jsonencode(var.consul)}
            register_as = "tagway"
            %{endif}
            cert_dir = ${jsonencode(var.cert_dir)}
            shutdown_delay = ${jsonencode(var.shutdown_delay)}
            drain_timeout = "20s"
          EOT
        }

        # Both tokens are optional. Without the first, the admin API answers only on loopback.
        #   nomad var put nomad/jobs/tagway admin_token=... consul_token=...
        # Rendered once, since a template that loses Nomad's servers can kill its task.
        template {
          destination = "secrets/env"
          env         = true
          once        = true
          data        = <<-EOT
            {{ if nomadVarExists "nomad/jobs/tagway" }}{{ with nomadVar "nomad/jobs/tagway" }}
            {{ if .admin_token.Value }}TAGWAY_ADMIN_TOKEN={{ .admin_token.Value | toJSON }}{{ end }}
            {{ if .consul_token.Value }}CONSUL_HTTP_TOKEN={{ .consul_token.Value | toJSON }}{{ end }}
            {{ end }}{{ end }}
          EOT
        }

        logs {
          max_files     = 10
          max_file_size = 20
        }

        # During an update, a node needs room for two.
        resources {
          cpu    = 500
          memory = 256
        }
      }
    }
  }
}
