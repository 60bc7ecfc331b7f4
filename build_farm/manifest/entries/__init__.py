"""The readers of manifest entries, one module for each kind."""
