"""What happens before the job's own program starts: its environment, and S3 transfers."""
