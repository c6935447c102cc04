"""The text that people type and read: sizes, durations, times, tables and text files."""
