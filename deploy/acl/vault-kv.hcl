# Vault: for kv = "secret/tagway/certs". Keep the rules for your version of the KV store.

# Version 2.
path "secret/metadata/tagway/certs/*" {
  capabilities = ["list"]
}

path "secret/data/tagway/certs/*" {
  capabilities = ["read"]
}

# Version 1.
path "secret/tagway/certs/*" {
  capabilities = ["list", "read"]
}

# To keep the token alive. Vault's default policy has these two as well.
path "auth/token/lookup-self" {
  capabilities = ["read"]
}

path "auth/token/renew-self" {
  capabilities = ["update"]
}
