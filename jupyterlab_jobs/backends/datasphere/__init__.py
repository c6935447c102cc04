"""The `datasphere` backend: Yandex DataSphere Jobs, through its gRPC API."""
