"""Putting our launch path in the place of Triton's."""

import importlib
from functools import cache
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from build_farm.model.errors import UsageError
from build_farm.toolchains.triton import compat
from build_farm.toolchains.triton.serve import autotuner, driver, guards, launch


@cache
def install() -> None:
    """The classes are changed, so kernels that exist already are served too."""
    if not compat.SUPPORTED:
        raise UsageError(f"build-farm serves Triton 3.6 to 3.9, and this is {triton.__version__}.")
    guards.install()
    # A driver that is active already has its shim, and stays.
    drivers: Any = importlib.import_module("triton.runtime.driver")
    drivers._create_driver = driver.make_driver
    JITFunction.run = launch.run
    Autotuner.run, Autotuner.warmup = autotuner.run, autotuner.warmup
