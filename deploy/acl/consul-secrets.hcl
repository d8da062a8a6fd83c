# Consul, beside consul-read.hcl or consul-write.hcl: for ACME. These keys hold private keys.
key_prefix "tagway-secrets/" {
  policy = "write"
}

# For the lock. The name is that of the node whose agent tagway talks to.
session_prefix "" {
  policy = "write"
}
