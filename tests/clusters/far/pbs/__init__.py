"""Stand-ins for OpenPBS 23.06. They run on the far side, with the standard library alone."""
