# tagway on every client node, reading Nomad's own services. See docs/nomad.md.
# An update closes each node's ports for a while, which tagway-production.nomad.hcl avoids.
#
#   nomad job run -var http_port=80 tagway.nomad.hcl
#
# With ACLs on, first attach ../acl/nomad-write.hcl and ../acl/nomad-fleet.hcl to the job.

variable "binary" {
  description = "Where tagway is installed on each node."
  default     = "/usr/local/bin/tagway"
}

variable "http_port" {
  description = "The port for clients."
  default     = 8080
}

variable "admin_port" {
  description = "The port for /readyz, /metrics and the admin API."
  default     = 9900
}

variable "shutdown_delay" {
  description = "How long whatever is in front needs to stop sending. Above 9s, raise kill_timeout."
  default     = "5s"
}

job "tagway" {
  type = "system"

  # A node's ports are closed while its proxy is replaced, so take one node at a time.
  update {
    max_parallel = 1
    auto_revert  = true
  }

  group "tagway" {
    # For a balancer in front that follows the service below.
    shutdown_delay = var.shutdown_delay

    network {
      port "http" {
        static = var.http_port
      }
      port "admin" {
        static = var.admin_port
      }
    }

    # Hands local/, with the saved catalog, to the next allocation on this node.
    ephemeral_disk {
      sticky = true
    }

    # An edge proxy comes back at once, and is never given up on.
    restart {
      attempts = 5
      interval = "30s"
      delay    = "1s"
      mode     = "delay"
    }

    service {
      name     = "tagway"
      provider = "nomad"
      port     = "http"

      check {
        type     = "http"
        port     = "admin"
        path     = "/readyz"
        interval = "2s"
        timeout  = "1s"
      }
    }

    task "tagway" {
      driver = "raw_exec"

      # More than --shutdown-delay plus --drain-timeout. A client caps it at its
      # max_kill_timeout, which is 30s by default.
      kill_timeout = "30s"

      # Sets NOMAD_TOKEN. With no NOMAD_ADDR, tagway uses the task API socket.
      identity {
        env = true
      }

      config {
        command = var.binary
        args = [
          "run",
          "--nomad",
          "--listen=web=${NOMAD_ADDR_http}",
          "--admin=${NOMAD_ADDR_admin}",
          "--state-dir=local/state",
          # For a balancer in front that probes /readyz.
          "--shutdown-delay=${var.shutdown_delay}",
          "--drain-timeout=20s",
        ]
      }

      # Without a token, the admin API answers only clients on loopback:
      #   nomad var put nomad/jobs/tagway admin_token=...
      # Rendered once, since a template that loses Nomad's servers can kill its task.
      template {
        destination = "secrets/env"
        env         = true
        once        = true
        data        = <<-EOT
          {{ if nomadVarExists "nomad/jobs/tagway" }}{{ with nomadVar "nomad/jobs/tagway" }}
          TAGWAY_ADMIN_TOKEN={{ .admin_token.Value | toJSON }}
          {{ end }}{{ end }}
        EOT
      }

      resources {
        cpu    = 500
        memory = 256
      }
    }
  }
}
