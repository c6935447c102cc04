"""Jobs from Python. Its public names are exported by the package itself."""
