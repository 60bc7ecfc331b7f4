"""`init`: writes a starter manifest for a module."""
