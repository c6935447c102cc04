"""The Python API: `Client` and its handles. The top-level package exports its public names."""
