"""Refs: the movable names of releases."""
