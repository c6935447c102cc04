"""The configuration file and the catalogue of instances."""
