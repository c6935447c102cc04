"""Reads a job's log and events: as a stream, as plain text, and as charts."""
