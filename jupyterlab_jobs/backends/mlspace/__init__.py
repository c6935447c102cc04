"""The `mlspace` backend: Cloud.ru ML Space, through its REST API."""
