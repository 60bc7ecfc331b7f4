"""Receipts: what the last build of a manifest made of each entry, and all that this depended on.

An entry whose receipt holds is not read, planned, looked up or encoded again. Receipts lie in the local cache.
"""
