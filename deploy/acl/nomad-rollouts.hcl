# Nomad, beside nomad-write.hcl: rollouts.
namespace "*" {
  # Nomad before 1.11.2 refuses these two: see docs/acls.md.
  capabilities = ["promote-deployment", "fail-deployment"]

  # The leader's lock and the replicas' counts, unless Consul holds them.
  variables {
    path "tagway-rollouts/*" {
      capabilities = ["read", "write", "destroy"]
    }
  }
}
