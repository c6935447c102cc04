"""Writes objects to archives and reads them back, and finds and applies changes to them."""
