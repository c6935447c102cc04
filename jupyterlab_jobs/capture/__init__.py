"""Turns a cell or a command into a `JobSpec`: its options, names, modules, files and variables."""
