# Nomad, beside nomad-read.hcl or nomad-write.hcl: what the replicas tell each other.
# Nomad heeds only the closest match for a namespace, so naming one here would void those files in it.
namespace "*" {
  variables {
    # Each replica's record, for `tagway replicas` and `tagway drain --wait`.
    path "tagway-replicas/*" {
      capabilities = ["read", "write", "destroy"]
    }

    # The audit trail, for `tagway history`.
    path "tagway-audit/*" {
      capabilities = ["read", "write", "destroy"]
    }
  }
}
