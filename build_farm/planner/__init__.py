"""Expands manifest entries to the variants to build."""
