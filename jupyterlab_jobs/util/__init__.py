"""Helpers that know nothing about jobs. They import no other part of this package."""
