"""A job's working folder: the files that were sent, the others on demand, and what it changed."""
