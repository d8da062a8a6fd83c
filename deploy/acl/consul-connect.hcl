# Consul, beside consul-read.hcl or consul-write.hcl: for `--connect`. Use the name that the flag gives.
# Consul issues a service's leaf certificate only to a token that may write that service.
service "tagway" {
  policy = "write"
}
