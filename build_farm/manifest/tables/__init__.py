"""Tuned tables, in JSON and CSV, as configs of a `kernel:` entry."""

from build_farm.manifest.tables.configs import with_tables

__all__ = ["with_tables"]
