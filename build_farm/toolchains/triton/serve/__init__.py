"""Replaces Triton's compiler with a lookup in the active releases."""
