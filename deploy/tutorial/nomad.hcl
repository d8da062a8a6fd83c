# Settings for the Nomad dev agent of docs/tutorial.md. They keep the agent on this machine.

bind_addr            = "127.0.0.1"
disable_update_check = true

client {
  network_interface        = "lo"
  preferred_address_family = "ipv4"

  # Nomad cannot measure the CPU of some virtual machines, and would then place no job.
  cpu_total_compute = 4000

  # The tutorial needs no Docker, and no cloud's metadata service.
  options = {
    "driver.allowlist"     = "raw_exec"
    "fingerprint.denylist" = "env_aws,env_gce,env_azure,env_digitalocean,vault"
  }
}

# The job uses Nomad's own service registry, so Nomad need not register or join through Consul.
consul {
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
