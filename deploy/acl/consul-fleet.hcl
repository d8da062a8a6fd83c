# Consul, beside consul-read.hcl or consul-write.hcl: what the replicas tell each other.
# Each replica's record, for `tagway replicas` and `tagway drain --wait`.
key_prefix "tagway-replicas/" {
  policy = "write"
}

# The audit trail, for `tagway history`.
key_prefix "tagway-audit/" {
  policy = "write"
}
