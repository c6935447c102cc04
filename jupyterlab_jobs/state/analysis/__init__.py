"""Reads source code and bytecode, without running it, to find what it uses and assigns."""
