"""Compile GPU kernels ahead of time, and launch them with no compiler.

The public names are those listed here and in `build_farm.api`. Every other module is private.
"""

# ruff: noqa: F405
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
    "Op",
    "Release",
    "ReleaseNotFoundError",
    "StaleKernelError",
    "StoreError",
    "UnsupportedTargetError",
    "UntrustedError",
    "UsageError",
    "WrongDeviceError",
    "activate",
    "counts",
    "kernel_counts",
    "open_release",
    "preload",
    "register_op",
]

if TYPE_CHECKING:
    from build_farm.api.serve import activate, counts, kernel_counts, preload, register_op
    from build_farm.model.errors import *  # noqa: F403
    from build_farm.runtime.loader import Release, open_release
    from build_farm.runtime.ops.op import Op
else:
    __getattr__ = lazy_attributes(
        globals(),
        {
            "build_farm.api.serve": ("activate", "counts", "kernel_counts", "preload", "register_op"),
            "build_farm.model.errors": tuple(name for name in __all__ if name.endswith("Error")),
            "build_farm.runtime.ops.op": ("Op",),
            "build_farm.runtime.loader": ("Release", "open_release"),
        },
    )
