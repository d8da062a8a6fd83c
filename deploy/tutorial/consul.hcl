# Settings for the Consul dev agent of docs/tutorial.md. They keep the agent on this machine.

bind_addr            = "127.0.0.1"
client_addr          = "127.0.0.1"
disable_update_check = true
