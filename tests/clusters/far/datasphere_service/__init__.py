"""A stand-in for DataSphere Jobs, written from its protos, its manual and its client."""
