# The job of docs/tutorial.md: two instances of app.py, whose new releases tagway judges.

variable "release" {
  description = "What the app responds with. A new value starts a canary."
  default     = "v1"
}

variable "status" {
  description = "The HTTP status of the app's responses. 500 makes a broken release."
  default     = "200"
}

job "shop" {
  # There is no auto_promote, because tagway promotes the canary.
  update {
    canary           = 1
    auto_revert      = true
    min_healthy_time = "2s"
  }

  group "shop" {
    count = 2

    # The time from deregistration to the stop signal, in which requests in flight finish.
    shutdown_delay = "3s"

    network {
      port "http" {}
    }

    service {
      name     = "shop"
      provider = "nomad"
      port     = "http"

      tags = [
        "tagway.route=shop.example.com",
        "tagway.rollout=25,50 interval=10s min-requests=20 latency-floor=1s",
      ]

      check {
        type     = "http"
        path     = "/health"
        interval = "2s"
        timeout  = "10s"
      }
    }

    task "shop" {
      driver = "raw_exec"

      config {
        command = "python3"
        args    = ["local/app.py", "${NOMAD_PORT_http}", var.release, var.status]
      }

      template {
        destination = "local/app.py"
        data        = file("app.py")
      }

      resources {
        cpu    = 100
        memory = 128
      }
    }
  }
}
