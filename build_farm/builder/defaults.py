"""The default limits of one compile. The API reads them at import, so this module imports nothing."""

DEFAULT_TIMEOUT = 600.0
DEFAULT_MEMORY_GIB = 4.0
