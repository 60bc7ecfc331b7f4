"""Tuned tables, in JSON and CSV, as configs of a `kernel:` entry or an op."""

from build_farm.manifest.tables.configs import Tuned, read_tables, with_tables

__all__ = ["Tuned", "read_tables", "with_tables"]
