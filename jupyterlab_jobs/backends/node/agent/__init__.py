"""The agent, which answers the service on a login node for as long as an SSH session lasts."""
