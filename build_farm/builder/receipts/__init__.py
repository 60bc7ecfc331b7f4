"""Receipts: each entry's results from the last build of a manifest, and the inputs that they depended on.

An entry with a valid receipt is not read, planned, looked up or encoded again. Receipts are kept in the local cache.
"""
