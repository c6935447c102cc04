"""State that lives in the process rather than in variables."""
