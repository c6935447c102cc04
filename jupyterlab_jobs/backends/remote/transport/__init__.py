"""Transports, which move a job's inputs, log and results between the service and a node.

`base` has the interface. `folder` and `store` work with any engine. Ray and DataSphere have
transports of their own, made of their logs and uploads.
"""
