"""The dialects of JSON tables. Each finds a file's configs, and the sizes for which the host picks each."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from build_farm.manifest import lookups
from build_farm.manifest.fields import Mapping, Node, is_absent
from build_farm.manifest.tables.file_names import File
from build_farm.model.errors import Position, did_you_mean, listing
from build_farm.model.manifest import span
from build_farm.model.shapes import Shape, Values

_NUMBER = r"([1-9][0-9]{0,17})"
_GEMM_BOUNDS = (1, *(2**power for power in range(2, 14)))
# The kernels whose host code in aiter passes bounds of its own.
_BOUNDS_BY_FAMILY = {
    "gemm_afp4wfp4_preshuffled": sorted((*_GEMM_BOUNDS[1:], 31)),
    "batched_gemm_afp4wfp4": sorted((*_GEMM_BOUNDS[1:], 320)),
    "gemm_a16w16_gated": [64, 128, 256, 512, 2048],
    "ff_a16w16_fused": [4, 8, 64, 4096],
}
_CONV_BOUNDS = tuple(2**power for power in range(2, 19))
_MOE_SPANS = {"small_M": span(1, 255), "medium_M": span(256, 1023), "large_M": span(1024, None)}
_SHADOWED = "the buckets that are tried first take every size", "remove it"
# aiter reads this architecture's MHC files on a GPU that has none of its own.
MHC_FALLBACK = "gfx942"


class Table(NamedTuple):
    # Without comments, which are the keys that start with `_` or `$`.
    root: Mapping
    file: File
    # The manifest's `bounds`, in ascending order.
    bounds: Sequence[int]
    # Where the host runs. None is any target.
    target: str | None = None


class Bucket(NamedTuple):
    """A config of a table."""

    # The keys that lead to it.
    path: tuple[str, ...]
    at: Position
    config: Node
    # The sizes that it is chosen for, besides those in the file's name. Each is one range.
    sizes: Shape
    # Why the host never chooses it, and the remedy.
    unreachable: tuple[str, str] | None = None


def _vllm(table: Table) -> Iterator[Bucket]:
    """The nearest batch size wins. Of two that are equally near, the one that comes first in the file does."""
    order = {int(key): n for n, key in enumerate(table.root.items) if re.fullmatch(_NUMBER, key)}
    sizes = sorted(order)
    starts = [1] + [(low + high + 1 + (order[low] < order[high])) // 2 for low, high in pairwise(sizes)]
    spans = _from_starts(dict(zip(map(str, sizes), starts, strict=False)))
    for key, node in table.root.items.items():
        if key in spans:
            # A null row means that the host does not use the kernel at those sizes.
            if not is_absent(node):
                yield from _leaves((f"M={key}",), table.root.keys[key], node, {"M": spans[key]})
        elif key != "triton_version":
            yield Bucket((key,), table.root.keys[key], node, {}, ("its name is invalid", "name it by its batch size"))


def _aiter_gemm(table: Table) -> Iterator[Bucket]:
    bounds = table.bounds or _BOUNDS_BY_FAMILY.get(table.file.family.lower().replace("-", "_"), _GEMM_BOUNDS)
    return _by_bounds(table.root, bounds, ("LEQ", "GEQ"))


def _aiter_conv(table: Table) -> Iterator[Bucket]:
    """An exact shape under `shapes` wins, then M_LEQ rising, then `any`."""
    for bucket in _by_bounds(table.root, table.bounds or _CONV_BOUNDS, ("LEQ",)):
        if bucket.path != ("shapes",) or not isinstance(shapes := bucket.config, Mapping):
            yield bucket
            continue
        for key, node in shapes.items.items():
            parts = [re.fullmatch(r"([A-Za-z]+)=([0-9]{1,18})", part) for part in key.split(",")]
            sizes = {part[1]: span(int(part[2]), int(part[2])) for part in parts if part}
            why = None if len(sizes) == len(parts) else ("its shape is invalid", "write N=1,C=64,... with no spaces")
            yield Bucket(("shapes", key), shapes.keys[key], node, sizes, why)


def _by_bounds(root: Mapping, bounds: Sequence[int], sides: Sequence[str]) -> Iterator[Bucket]:
    """The host tries M_LEQ rising, then M_GEQ falling, then `any`, and looks only at `bounds`."""
    spans: dict[str, Values] = {}
    first, last = 1, None
    for bound in bounds:
        if (name := f"M_LEQ_{bound}") in root.items:
            spans[name], first = span(first, bound), bound + 1
    at_least = [(f"M_GEQ_{bound}", bound) for bound in reversed(bounds) if "GEQ" in sides]
    for name, bound in (*at_least, ("any", 1)):
        if name in root.items and (last is None or last >= first):
            spans[name], last = span(max(first, bound), last), bound - 1
    names = {"any", *(f"M_{side}_{bound}" for side in sides for bound in bounds)}
    other_bound = f"the host looks only at the bounds {listing(map(str, bounds), 20)}"

    def why(key: str) -> tuple[str, str]:
        if key in names:
            return _SHADOWED
        if re.fullmatch(f"M_({'|'.join(sides)})_{_NUMBER}", key):
            return other_bound, "use one of those, or set `bounds` if the host passes its own"
        number = "".join(filter(str.isdigit, key)) or "x"
        meant = [*(f"M_{side}_{number}" for side in sides), "any"]
        return "its name is invalid", did_you_mean(key, names.intersection(meant), f"name it one of: {listing(meant)}")

    return _flat(root, {key: {"M": values} for key, values in spans.items()}, why)


def _aiter_mhc(table: Table) -> Iterator[Bucket]:
    """Despite their names, M_LEQ_x and a file's C=x are thresholds: the largest that is not above the size wins."""
    channels = {"C": _mhc_channels(table.file, table.target)}
    return _by_thresholds(table.root, "M", "M_LEQ_", "any", channels)


def _mhc_channels(file: File, target: str | None) -> Values:
    """The values of C for which the host opens this file, and not one of its neighbours."""
    patterns = (f"{prefix}-{glob.escape(file.family)}-C=*.json" for prefix in (target, file.target, MHC_FALLBACK))
    folder = file.path.parent
    neighbours = [File(folder / name, name) for pattern in patterns for name in lookups.matches(pattern, folder)]
    first = file.sizes.get("C", 1)
    above = [other.sizes["C"] for other in neighbours if other.sizes.get("C", 0) > first]
    return span(first, min(above) - 1 if above else None)


def _aiter_mhc_post(table: Table) -> Iterator[Bucket]:
    return _by_thresholds(table.root, "C", "C_", "default", {})


def _by_thresholds(root: Mapping, size: str, prefix: str, default: str, others: Shape) -> Iterator[Bucket]:
    starts = {key: int(match[1]) for key in root.items if (match := re.fullmatch(prefix + _NUMBER, key))}
    if 1 not in starts.values():
        starts[default] = 1
    invalid = "its name is invalid", f"name it {prefix}x or {default}"
    shapes = {key: others | {size: values} for key, values in _from_starts(starts).items()}
    return _flat(root, shapes, lambda key: _SHADOWED if key == default else invalid)


def _aiter_moe(table: Table) -> Iterator[Bucket]:
    shapes = {key: {"M": values} for key, values in _MOE_SPANS.items()}
    return _flat(table.root, shapes, lambda key: ("its name is invalid", did_you_mean(key, _MOE_SPANS)))


def _aiter_named(table: Table) -> Iterator[Bucket]:
    """The host picks a config by name, under rules of its own. So each may be chosen, at any size."""
    for key, node in table.root.items.items():
        yield from _leaves((key,), table.root.keys[key], node, {})


def _from_starts(starts: dict[str, int]) -> dict[str, Values]:
    """Give each key the sizes from its start up to the next one."""
    keys = sorted(starts, key=starts.__getitem__)
    lasts = [*(starts[key] - 1 for key in keys[1:]), None]
    return {key: span(starts[key], last) for key, last in zip(keys, lasts, strict=False)}


def _flat(root: Mapping, shapes: dict[str, Shape], why: Callable[[str], tuple[str, str]]) -> Iterator[Bucket]:
    for key, node in root.items.items():
        yield Bucket((key,), root.keys[key], node, shapes.get(key, {}), None if key in shapes else why(key))


def _leaves(path: tuple[str, ...], at: Position, node: Node, sizes: Shape) -> Iterator[Bucket]:
    """Yield the configs under a node. An object that holds only objects is a group of them."""
    if isinstance(node, Mapping) and node.items and all(isinstance(item, Mapping) for item in node.items.values()):
        for key, item in node.items.items():
            yield from _leaves((*path, key), node.keys[key], item, sizes)
    else:
        yield Bucket(path, at, node, sizes)


JSON_DIALECTS: dict[str, Callable[[Table], Iterator[Bucket]]] = {
    "vllm": _vllm,
    "sglang": _vllm,
    "aiter-gemm": _aiter_gemm,
    "aiter-conv": _aiter_conv,
    "aiter-mhc": _aiter_mhc,
    "aiter-mhc-post": _aiter_mhc_post,
    "aiter-moe": _aiter_moe,
    "aiter-named": _aiter_named,
}


def is_mhc(file: File) -> bool:
    return "-MHC_FUSED" in file.path.stem


def detect_dialect(table: Table) -> str | None:
    """Return the dialect that a file's name and keys show, if they show one."""
    root, stem = table.root, table.file.path.stem

    def has(pattern: str) -> bool:
        return any(re.fullmatch(pattern, key, re.IGNORECASE) for key in root.items)

    if has(r"any|m_[lg]eq.*|shapes"):
        is_conv = "shapes" in root.items or re.match(r"gfx\w+-CONV-", stem)
        return "aiter-mhc" if is_mhc(table.file) else "aiter-conv" if is_conv else "aiter-gemm"
    if stem.endswith("-MHC_POST"):
        return "aiter-mhc-post"
    if _MOE_SPANS.keys() <= root.items.keys():
        return "aiter-moe"
    if has(_NUMBER):
        # vLLM's LoRA tables nest five levels of numbers, of which the first is not a batch size.
        inner = (key for node in root.items.values() if isinstance(node, Mapping) for key in node.items)
        return None if any(map(str.isdigit, inner)) else "vllm"
    is_aiters = table.file.device is None and (table.file.target or "").startswith("gfx")
    return "aiter-named" if is_aiters and all(isinstance(node, Mapping) for node in root.items.values()) else None
