"""The `ray` backend, through the Jobs REST API. Nothing here imports Ray."""
