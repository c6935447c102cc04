"""The far side of a shell backend. It runs with the standard library alone, while a link lasts."""
