# Consul, beside consul-read.hcl or consul-write.hcl: for `--register-as tagway`.
service "tagway" {
  policy = "write"
}
