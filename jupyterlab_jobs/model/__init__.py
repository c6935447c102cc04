"""The plain typed data that all other packages share. It needs only the standard library."""
