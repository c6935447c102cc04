"""Static analysis: what code reads, imports and names, found without running it."""
