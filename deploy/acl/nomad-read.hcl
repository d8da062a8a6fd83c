# Nomad: tagway routes, and follows policy that others write.
namespace "*" {
  # Services, allocations, their checks and their events.
  capabilities = ["read-job"]

  variables {
    path "tagway/*" {
      capabilities = ["read"]
    }
  }
}
