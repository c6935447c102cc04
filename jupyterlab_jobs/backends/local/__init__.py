"""The `local` backend: a queue of jobs on the machine where the service runs."""
