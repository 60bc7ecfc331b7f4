"""Code objects, releases, refs and the build cache. docs/store.md describes the format."""
