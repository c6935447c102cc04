"""Job files: YAML in the format of DataSphere Jobs, with our options as further keys."""
