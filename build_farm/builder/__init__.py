"""Compiles the planned variants, applies the drop rules, and publishes a release."""
