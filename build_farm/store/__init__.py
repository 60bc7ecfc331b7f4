"""Code objects, releases, refs and the build cache. docs/internals/stored-format.md describes the format."""
