"""A manifest's `ops`, each expanded to the `kernel:` entries that its contract needs."""

from build_farm.manifest.ops.entries import read_op

__all__ = ["read_op"]
