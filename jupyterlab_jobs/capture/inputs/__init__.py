"""What is sent with a job: files, modules, environment variables, secrets and software."""
