"""One function for each thing that a user does. Whatever a command does, a Python caller can do here."""

from build_farm.api.building import DEFAULT_MEMORY_GIB, DEFAULT_TIMEOUT, build, plan
from build_farm.api.inspecting import export, show, verify

__all__ = ["DEFAULT_MEMORY_GIB", "DEFAULT_TIMEOUT", "build", "export", "plan", "show", "verify"]
