"""The job's side: loads the input, and collects what the cell changed."""
