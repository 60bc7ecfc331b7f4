"""Serving FlyDSL from the moment a program imports it. This module imports none of it."""

import importlib
import importlib.util
import sys
from functools import cache
from typing import Any

from build_farm.model.errors import NoDeviceError
from build_farm.model.release import Shard, Variant
from build_farm.model.targets import target_name
from build_farm.runtime.catalog import Catalog
from build_farm.serving.session import SESSION
from build_farm.toolchains.common.import_hooks import when_imported


@cache
def activate() -> None:
    SESSION.preload_launcher = _preload
    when_imported("flydsl.runtime.device", _ask_the_driver)
    when_imported("flydsl.compiler", _install)


def _install() -> None:
    from build_farm.toolchains.flydsl.serve.launch import install

    install()


def _ask_the_driver() -> None:
    """FlyDSL asks a program of ROCm's which GPU this is, and without that program takes it for a gfx942."""
    device: Any = sys.modules["flydsl.runtime.device"]
    guess = device._arch_from_hardware

    @cache
    def architecture() -> str:
        try:
            name = target_name(SESSION.context.driver.architecture(SESSION.context.device()))
        except NoDeviceError:
            name = ""
        return name if name.startswith("gfx") else str(guess())

    device._arch_from_hardware = architecture


def _preload(catalog: Catalog, shard: Shard, variant: Variant, device: int) -> bool:
    if importlib.util.find_spec("flydsl") is None:
        return False
    # First on its own: its import starts serving, which imports the module of the next line.
    importlib.import_module("flydsl.compiler")
    from build_farm.toolchains.flydsl.serve.launch import preload

    return preload(catalog, shard, variant, device)
