"""Writes a job's log and events, with secrets masked."""
