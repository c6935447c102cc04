"""The submitter's folder as a job sees it: what is listed, served and held back."""
