# Vault: for pki = "pki/issue/tagway". The role decides which names can be issued.
path "pki/issue/tagway" {
  capabilities = ["update"]
}

# To keep the token alive. Vault's default policy has these two as well.
path "auth/token/lookup-self" {
  capabilities = ["read"]
}

path "auth/token/renew-self" {
  capabilities = ["update"]
}
