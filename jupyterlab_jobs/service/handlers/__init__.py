"""The HTTP API. `routes` lists the handlers, which only translate requests and replies."""
