"""Carries what cells did to libraries: registrations, settings and patches.

`scanner` walks the statements that have run, `recorder` logs those that `heuristics` takes for a
change, `values` works out their arguments, and `replay` makes the changes again on the other side.
"""
