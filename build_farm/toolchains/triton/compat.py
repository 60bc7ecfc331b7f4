"""All that differs between Triton 3.6 and 3.9."""

import re
from typing import Any

import triton

from build_farm.model.variants import Descriptor
from build_farm.toolchains.triton.descriptors import tdm_template

VERSION = tuple(map(int, re.findall(r"\d+", triton.__version__)[:2]))
SUPPORTED = (3, 6) <= VERSION <= (3, 9)

# PTX numbers three element types differently from cuTensorMapEncodeTiled.
_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}


def descriptor(meta: dict[str, Any] | None, backend: str, waves: int) -> Descriptor:
    """How this Triton passes a host tensor descriptor that the compiler has described with `meta`."""
    if not meta:
        return Descriptor("parts", flags=("padding",) if VERSION < (3, 7) else ("padding", "round_f32_to_tf32"))
    block = tuple(meta["block_size"])
    if backend == "hip":
        padding = (meta.get("interval_padding_pairs") or [(0, 0)])[0]
        template = tdm_template(block, meta["elem_bits"], waves, padding, enabled=VERSION >= (3, 8))
        return Descriptor("tdm", template=template.hex())
    return Descriptor(
        "tma",
        block=block,
        element_type=_HOST_ELEMENT_TYPES.get(meta["elem_type"], meta["elem_type"]),
        element_bytes=meta["elem_size"],
        swizzle=meta["swizzle"],
        packed=bool(meta["fp4_padded"]),
    )


def workspace(metadata: dict[str, Any]) -> tuple[int, int]:
    """The bytes of global scratch memory for each work-group, and their alignment. 3.6 has none on AMD."""
    size = metadata.get("global_scratch_size") or 0
    return size, (metadata.get("global_scratch_align") or 1) if size else 1
