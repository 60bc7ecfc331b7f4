"""Frozen values, their canonical encoding, and errors. No I/O."""
