"""Checks a kernel's resource usage against the limits of its target and its manifest."""

from collections.abc import Mapping

from msgspec import Struct

from build_farm.model.targets import Target
from build_farm.model.variants import Resources

# Each resource that a manifest may limit: its label in reports, its unit, and what usually lowers it.
LIMITABLE = {
    "lds_bytes": ("LDS", " bytes", "fewer stages or smaller tiles"),
    "threads": ("threads", "", "a lower num_warps or block"),
    "registers": ("registers", "", "smaller tiles or more warps"),
    "spills": ("spills", "", "smaller tiles or more warps"),
    "scratch_bytes": ("scratch", " bytes", "smaller tiles or more warps"),
}
_RESOURCES = LIMITABLE | {"tensor_memory_columns": ("tensor memory", " columns", "smaller tiles")}


class Overrun(Struct, frozen=True):
    label: str
    message: str
    remedy: str
    resource: str


def overruns(usage: Resources, target: Target, limits: Mapping[str, int]) -> list[Overrun]:
    """List the hardware and manifest limits that a kernel with this usage exceeds."""
    has = f"{target.name} has"
    ceilings = [
        ("lds_bytes", target.lds_bytes, has),
        ("threads", target.max_threads, has),
        ("tensor_memory_columns", target.tensor_memory_columns, has),
        *((name, limit, "the manifest's limit is") for name, limit in limits.items()),
    ]
    if target.backend == "cuda" and usage.registers:
        # An SM has four banks of 16,384 registers; a warp allocates from one, in units of eight per thread.
        warp_registers = -(-usage.registers // 8) * 8 * target.wave_size
        most = 4 * (16_384 // warp_registers) * target.wave_size
        if most < target.max_threads:
            ceilings.append(("threads", most, f"at {usage.registers} registers each, {has} room for"))
    exceeded = []
    for name, limit, owner in ceilings:
        if (need := getattr(usage, name)) > limit:
            label, unit, remedy = _RESOURCES[name]
            exceeded.append(Overrun(label, f"{label}: needs {need:,}{unit}; {owner} {limit:,}", remedy, name))
    return exceeded
