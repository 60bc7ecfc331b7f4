"""Compile GPU kernels ahead of time, and launch them with no compiler.

The public names are those listed here and in `build_farm.api`. Every other module is private.
"""

from build_farm.model.errors import (
    AmbiguousVariantError,
    ArgumentError,
    BuildFarmError,
    DamagedStoreError,
    DriverError,
    LaunchError,
    ManifestError,
    NewerFormatError,
    NoDeviceError,
    NoVariantError,
    ReleaseNotFoundError,
    StoreError,
    UsageError,
    WrongDeviceError,
)
from build_farm.runtime.release import Release, open_release

__all__ = [
    "AmbiguousVariantError",
    "ArgumentError",
    "BuildFarmError",
    "DamagedStoreError",
    "DriverError",
    "LaunchError",
    "ManifestError",
    "NewerFormatError",
    "NoDeviceError",
    "NoVariantError",
    "Release",
    "ReleaseNotFoundError",
    "StoreError",
    "UsageError",
    "WrongDeviceError",
    "open_release",
]
