"""Gives what the notebook chose by asking for a GPU the answer of the machine that runs it."""
