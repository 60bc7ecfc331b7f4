"""Proves that every call that an op accepts has a variant."""
