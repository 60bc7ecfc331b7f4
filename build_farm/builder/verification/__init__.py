"""Checks of what was built: against this machine, and against a second compile."""
