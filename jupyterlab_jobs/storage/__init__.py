"""The home folder on disk: the names of its files, and how records are read and written."""
