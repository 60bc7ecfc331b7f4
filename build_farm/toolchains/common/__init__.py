"""Code that several toolchains share."""
