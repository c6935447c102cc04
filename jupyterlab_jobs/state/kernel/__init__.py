"""The submitter's side: sends a job's input, and applies its result."""
