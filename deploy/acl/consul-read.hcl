# Consul: tagway routes, and follows policy that others write.
service_prefix "" {
  policy = "read"
}

# Consul hides the instances on nodes that a token may not read.
node_prefix "" {
  policy = "read"
}

# `list` is `read`, plus the right to watch where `acl.enable_key_list_policy` is on.
key_prefix "tagway/" {
  policy = "list"
}

# Only with --tags fabio: its route commands.
key_prefix "fabio/config" {
  policy = "list"
}
