"""`release.op(name)`: a kernel that is called by shape."""

from build_farm.runtime.ops.op import Op

__all__ = ["Op"]
