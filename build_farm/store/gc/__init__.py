"""Garbage collection: removing and repacking what no kept release needs."""
