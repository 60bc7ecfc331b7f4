"""Reads tuned tables, in JSON and CSV, as the configs of a `kernel:` entry or an op."""
