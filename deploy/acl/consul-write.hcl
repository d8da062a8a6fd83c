# Consul: tagway routes, and `tagway split`, `colors`, `promote` and `rollback` work.
service_prefix "" {
  policy = "read"
}

# Consul hides the instances on nodes that a token may not read.
node_prefix "" {
  policy = "read"
}

key_prefix "tagway/" {
  policy = "write"
}

# Only with --tags fabio: its route commands.
key_prefix "fabio/config" {
  policy = "list"
}
