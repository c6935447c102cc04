"""Runs one job folder: a small supervising parent, and the user's process under it."""
