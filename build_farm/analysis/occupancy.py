"""How many waves of a kernel a SIMD can hold. The tests compare this with each vendor's own figure."""

from msgspec import Struct

from build_farm.model.targets import KIB, Target
from build_farm.model.variants import Resources

# SIMDs in an AMD compute unit or work-group processor, and in an NVIDIA SM, where they are called partitions.
_SIMDS = 4


class Core(Struct, frozen=True):
    """The capacity of a compute unit or SM. Register counts are for one lane of a SIMD."""

    register_file: int
    register_granule: int
    registers_per_thread: int
    waves: int
    work_groups: int
    # The LDS that all resident work-groups share, as a multiple of what one may use.
    lds_pools: int = 1


_CDNA = Core(512, 8, 512, waves=8, work_groups=32)
_RDNA = Core(1536, 24, 256, waves=16, work_groups=64, lds_pools=2)
CORES = {
    **dict.fromkeys(("gfx90a", "gfx942", "gfx950"), _CDNA),
    **dict.fromkeys(("gfx1100", "gfx1101", "gfx1151", "gfx1200", "gfx1201"), _RDNA),
    **dict.fromkeys(("gfx1250", "gfx1250-strict"), Core(1024, 16, 1024, waves=16, work_groups=64)),
    **dict.fromkeys(("sm_80", "sm_90", "sm_100", "sm_103"), Core(512, 8, 255, waves=16, work_groups=32)),
    "sm_86": Core(512, 8, 255, waves=12, work_groups=16),
    **dict.fromkeys(("sm_89", "sm_120", "sm_121"), Core(512, 8, 255, waves=12, work_groups=24)),
}


def occupancy(usage: Resources, target: Target) -> float | None:
    """Compute the resident waves per SIMD that registers and LDS allow. None if the target's core is unknown."""
    core = CORES.get(target.name)
    if core is None or not usage.threads:
        return None
    waves = min(core.waves, core.register_file // _rounded(usage.registers or 1, core.register_granule))
    if core is _CDNA and usage.scalar_registers > 100:
        waves = min(waves, 7)
    # NVIDIA's driver reserves 1 KiB per work-group, so a target's `lds_bytes` is 1 KiB less than the pool.
    reserved, granule = (KIB, 128) if target.backend == "cuda" else (0, 1)
    pool, share = target.lds_bytes * core.lds_pools + reserved, _rounded(usage.lds_bytes + reserved, granule)
    group = -(-usage.threads // target.wave_size)
    groups = min(waves * _SIMDS // group, pool // max(share, 1), core.work_groups)
    return groups * group / _SIMDS


def _rounded(number: int, granule: int) -> int:
    return -(-number // granule) * granule
