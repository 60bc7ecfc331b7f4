"""Expands ops into entries, and proves that every call that an op accepts has a variant."""
