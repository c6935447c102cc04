"""Backends that are reached through a shell: this machine's, or `ssh`. The service's side."""
