# A sample app behind tagway, deployed by canary. See docs/nomad.md.
#
#   nomad job run app.nomad.hcl
#   nomad job run -detach -var release=v2 app.nomad.hcl
#   nomad job promote shop

variable "release" {
  description = "What the app answers with. A new value starts a canary."
  default     = "v1"
}

variable "host" {
  description = "The host name that the app is published under."
  default     = "shop.example.com"
}

variable "command" {
  description = "The app. It listens on APP_PORT and answers /health."
  default     = "python3"
}

variable "args" {
  type    = list(string)
  default = ["-m", "http.server", "--directory", "local", "--bind", "$${NOMAD_IP_http}", "$${APP_PORT}"]
}

job "shop" {
  update {
    canary           = 1
    max_parallel     = 1
    min_healthy_time = "3s"
    auto_revert      = true
  }

  group "shop" {
    count = 2

    # From deregistration until the stop signal. Keep it above the longest request.
    shutdown_delay = "5s"

    network {
      port "http" {}
    }

    service {
      name     = "shop"
      provider = "nomad"
      port     = "http"

      # No canary_tags are needed: tagway asks Nomad which allocations are canaries.
      tags = [
        "tagway.route=${var.host}",
        "tagway.canary=10",
      ]

      # Nomad lists an instance before it listens. The check keeps traffic away until it does.
      check {
        type     = "http"
        path     = "/health"
        interval = "2s"
        timeout  = "1s"
      }
    }

    task "shop" {
      driver = "raw_exec"

      config {
        command = var.command
        args    = var.args
      }

      env {
        APP_NAME = var.release
        APP_PORT = "${NOMAD_PORT_http}"
      }

      # The two pages of the default command.
      template {
        destination = "local/index.html"
        data        = "${var.release}\n"
      }

      template {
        destination = "local/health"
        data        = "ok\n"
      }

      resources {
        cpu    = 100
        memory = 128
      }
    }
  }
}
