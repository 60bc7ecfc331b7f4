"""Replaces FlyDSL's compiler with a lookup in the active releases."""
