"""`torch.autocast` on the virtual GPU. torch's own kernels for it pass over meta tensors, so these replace them."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from build_farm._patch import UnsupportedVersionError, patch, private
from build_farm.trace.gpu.operators.known_values import is_virtual, mapped, tensors_in

_KEY = private(torch, "_C.DispatchKey.AutocastCUDA")
_POLICIES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")


def install() -> None:
    def set_enabled(*args: Any) -> None:
        original(*args)
        if torch.is_autocast_enabled("cuda"):
            _kernels()
            # A GPU tensor carries this key itself. Where autocast is off, its exclusion still wins.
            private(torch, "_C._dispatch_tls_set_dispatch_key_included")(_KEY, True)

    original = patch(torch, "set_autocast_enabled", set_enabled)


@functools.cache
def _kernels() -> Any:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # It warns of each kernel that is replaced.
        for policy, operator in _operators():
            library.impl(operator, _kernel(policy, operator), "AutocastCUDA")
    return library


def _operators() -> Iterator[tuple[str, Any]]:
    """Read each operator's policy from the header that torch's own kernels are made from."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for policy in _POLICIES:
        if not (macro := re.search(rf"#define AT_FORALL_{policy}\(_\)((?:.*\\\n)+.*)", header)):
            raise UnsupportedVersionError("torch", f"AT_FORALL_{policy}")
        for name, overload in re.findall(r"\b_\((\w+)(?:, (\w+))?\)", macro[1]):
            yield policy, getattr(getattr(torch.ops.aten, name), overload or "default")


def _is_eligible(tensor: Any) -> bool:
    return is_virtual(tensor) and tensor.is_floating_point() and tensor.dtype is not torch.float64


def _kernel(policy: str, operator: Any) -> Callable[..., Any]:
    names = [argument.name for argument in private(operator, "_schema").arguments]
    without_autocast = functools.partial(
        private(torch, "_C._ExcludeDispatchKeyGuard"), private(torch, "_C.DispatchKeySet")(_KEY)
    )

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with without_autocast():
            if policy != "FP32_SET_OPT_DTYPE":
                return operator(*_cast(args, _dtype(policy, args)), **kwargs)
            named = dict(zip(names, args, strict=False)) | kwargs
            if _is_eligible(args[0]) and named.get("dtype") is None:
                named["dtype"] = torch.float32
            return operator(**named)

    return kernel


def _dtype(policy: str, args: Sequence[Any]) -> Any:
    is_wide = policy == "PROMOTE" and any(tensor.dtype is torch.float32 for tensor in tensors_in(args))
    return torch.float32 if is_wide or policy == "FP32" else torch.get_autocast_dtype("cuda")


def _cast(args: Sequence[Any], dtype: Any) -> Any:
    return mapped(lambda tensor: tensor.to(dtype) if _is_eligible(tensor) else tensor, args)
