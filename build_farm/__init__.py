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
    "open_release",
    "preload",
    "register_op",
]

if TYPE_CHECKING:
    from build_farm.api.serve import activate, counts, preload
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
        UnsupportedTargetError,
        UntrustedError,
        UsageError,
        WrongDeviceError,
    )
    from build_farm.runtime.loader import Release, open_release
    from build_farm.runtime.ops import Op
    from build_farm.runtime.ops.torch_ops import register_op
else:
    __getattr__ = lazy_attributes(
        globals(),
        {
            "build_farm.api.serve": ("activate", "counts", "preload"),
            "build_farm.runtime.ops.torch_ops": ("register_op",),
            "build_farm.model.errors": tuple(name for name in __all__ if name.endswith("Error")),
            "build_farm.runtime.ops": ("Op",),
            "build_farm.runtime.loader": ("Release", "open_release"),
        },
    )
