# Nomad, beside nomad-read.hcl or nomad-write.hcl: for ACME. These Variables hold private keys.
# Nomad heeds only the closest match for a namespace, so naming one here would void those files in it.
namespace "*" {
  variables {
    path "tagway-secrets/*" {
      capabilities = ["read", "write", "destroy"]
    }
  }
}
