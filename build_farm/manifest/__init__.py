"""YAML to validated values, with source positions."""

from build_farm.manifest.reader import read_manifests

__all__ = ["read_manifests"]
