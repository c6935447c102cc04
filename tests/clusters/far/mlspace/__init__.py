"""A stand-in for Cloud.ru ML Space, written from its published schema and its users' notes."""
