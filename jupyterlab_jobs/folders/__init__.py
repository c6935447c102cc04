"""Lists and serves the submitter's files to a job, and decides which it may not have."""
