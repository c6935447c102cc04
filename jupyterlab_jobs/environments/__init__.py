"""Pins packages where a job is submitted, and builds them where it runs."""
