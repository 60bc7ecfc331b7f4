"""Releases as Python wheels, one for each target."""
