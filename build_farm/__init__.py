"""Compile GPU kernels ahead of time, and launch them with no compiler.

The public names are those listed here and in `build_farm.api`. Every other module is private.
"""

from build_farm._lazy import TYPE_CHECKING, lazy_attributes

__all__ = [
    "AmbiguousVariantError",
    "ArgumentError",
    "BuildFarmError",
    "CompileRefusedError",
    "DamagedStoreError",
    "DriverError",
    "KnownFailureError",
    "LaunchError",
    "ManifestError",
    "MissError",
    "NewerFormatError",
    "NoDeviceError",
    "NoVariantError",
    "Release",
    "ReleaseNotFoundError",
    "StaleKernelError",
    "StoreError",
    "UntrustedError",
    "UsageError",
    "WrongDeviceError",
    "activate",
    "counts",
    "open_release",
    "preload",
]

if TYPE_CHECKING:
    from build_farm.api.serving import activate, counts, preload
    from build_farm.model.errors import (
        AmbiguousVariantError,
        ArgumentError,
        BuildFarmError,
        CompileRefusedError,
        DamagedStoreError,
        DriverError,
        KnownFailureError,
        LaunchError,
        ManifestError,
        MissError,
        NewerFormatError,
        NoDeviceError,
        NoVariantError,
        ReleaseNotFoundError,
        StaleKernelError,
        StoreError,
        UntrustedError,
        UsageError,
        WrongDeviceError,
    )
    from build_farm.runtime.release import Release, open_release
else:
    __getattr__ = lazy_attributes(
        globals(),
        {
            "build_farm.api.serving": ("activate", "counts", "preload"),
            "build_farm.model.errors": tuple(name for name in __all__ if name.endswith("Error")),
            "build_farm.runtime.release": ("Release", "open_release"),
        },
    )
