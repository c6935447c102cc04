"""The options of a job: their one definition, and the forms in which they are read and written."""
