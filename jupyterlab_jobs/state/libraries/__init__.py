"""Carries what cells did to a library: its registrations, settings and patches."""
