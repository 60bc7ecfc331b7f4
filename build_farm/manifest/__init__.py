"""Reads manifests into validated values, with source positions. Only `reader` and `document` need PyYAML."""
