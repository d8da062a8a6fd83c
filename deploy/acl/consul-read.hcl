# Consul: tagway routes, and follows policy that others write.
service_prefix "" {
  policy = "read"
}

# Consul hides the instances on nodes that a token may not read.
node_prefix "" {
  policy = "read"
}

key_prefix "tagway/" {
  policy = "read"
}

# Only with --tags fabio: its route commands.
key_prefix "fabio/config" {
  policy = "read"
}
