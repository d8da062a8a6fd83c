# Consul, beside consul-write.hcl: rollouts. The leader's lock and the replicas' counts lie here.
key_prefix "tagway-rollouts/" {
  policy = "write"
}

session_prefix "" {
  policy = "write"
}
