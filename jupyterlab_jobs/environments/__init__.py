"""Pins packages where a job is submitted, and builds its environment where it runs."""
