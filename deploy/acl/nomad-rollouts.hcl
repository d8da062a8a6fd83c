# Nomad, beside nomad-read.hcl or nomad-write.hcl: rollouts.
namespace "*" {
  # Nomad has no narrower right to promote or fail a deployment. It also allows running any job.
  capabilities = ["submit-job"]

  # The leader's lock and the replicas' counts, unless Consul holds them.
  variables {
    path "tagway-rollouts/*" {
      capabilities = ["list", "read", "write", "destroy"]
    }
  }
}
