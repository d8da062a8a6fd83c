# Nomad: tagway routes, and `tagway split`, `colors`, `promote` and `rollback` work.
namespace "*" {
  # Services, allocations, their checks and their events.
  capabilities = ["read-job"]

  variables {
    path "tagway/*" {
      # A variable is destroyed when its last item is cleared.
      capabilities = ["read", "write", "destroy"]
    }
  }
}
