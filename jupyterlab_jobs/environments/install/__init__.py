"""Installs a job's packages on the machine where it runs. `prepare` is the entry point."""
