"""Recognises secrets, and keeps them out of stored records."""
