"""Shows a job the submitter's files that were not sent with it, and fetches those that it opens."""
