"""The architectures that we know, with their limits. docs/reference/targets.md names the sources."""

import re
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.targets.modes import overlaid

Backend: TypeAlias = Literal["hip", "cuda"]
KIB = 1024
MAX_DEVICES = 64
RUNTIME_VERSION = r"[0-9]+\.[0-9]+(\.[0-9A-Za-z-]+)?"
_DEFAULT_MODES = {
    **dict.fromkeys(("gfx908", "gfx90a", "gfx942", "gfx950"), ("sramecc+", "xnack-")),
    "gfx1250": ("xnack+",),
}


class Target(Struct, frozen=True, omit_defaults=True):
    """All limits are for one work-group (thread block)."""

    name: str
    wave_size: int
    lds_bytes: int
    max_threads: int = 1024
    tensor_memory_columns: int = 0
    # What host code is told in a trace. They belong to one product, not to the architecture; 0 is unknown.
    compute_units: int = 0
    device_name: str = ""
    # The rest describes a machine, so a release does not store it. Empty is the default.
    # The modes that the manifest says its GPUs run in, such as `xnack+`.
    given_modes: tuple[str, ...] = ()
    memory_gib: int = 0
    device_count: int = 0
    # Of ROCm or CUDA.
    runtime_version: str = ""

    def stored(self) -> "Target":
        return replace(self, given_modes=(), memory_gib=0, device_count=0, runtime_version="")

    @property
    def modes(self) -> tuple[str, ...]:
        """The modes that its GPUs run in, as far as they are known."""
        return overlaid(_DEFAULT_MODES.get(self.name, ()), self.given_modes)

    @property
    def backend(self) -> Backend:
        return backend_of(self.name)


def _builtin(name: str, lds_kib: int, compute_units: int, device_name: str, tensor_memory_columns: int = 0) -> Target:
    return Target(name, wave_size_of(name), lds_kib * KIB, 1024, tensor_memory_columns, compute_units, device_name)


def wave_size_of(name: str) -> int:
    """Return the wave size of Triton's code: 64 up to gfx9, and 32 elsewhere."""
    return 64 if name.startswith("gfx") and len(name) == len("gfx942") else 32


TARGETS = {
    target.name: target
    for target in (
        _builtin("gfx90a", 64, 104, "AMD Instinct MI210"),
        _builtin("gfx942", 64, 304, "AMD Instinct MI300X"),
        _builtin("gfx950", 160, 256, "AMD Instinct MI355X"),
        _builtin("gfx1100", 64, 48, "AMD Radeon RX 7900 XTX"),
        _builtin("gfx1101", 64, 30, "AMD Radeon RX 7800 XT"),
        _builtin("gfx1151", 64, 20, "Radeon 8060S Graphics"),
        _builtin("gfx1200", 64, 16, "AMD Radeon RX 9060 XT"),
        _builtin("gfx1201", 64, 32, "AMD Radeon RX 9070 XT"),
        _builtin("gfx1250", 320, 256, "AMD Instinct gfx1250"),
        _builtin("gfx1250-strict", 320, 256, "AMD Instinct gfx1250"),
        _builtin("sm_80", 163, 108, "NVIDIA A100-SXM4-80GB"),
        _builtin("sm_86", 99, 80, "NVIDIA A10G"),
        _builtin("sm_89", 99, 142, "NVIDIA L40S"),
        _builtin("sm_90", 227, 132, "NVIDIA H100 80GB HBM3"),
        _builtin("sm_100", 227, 148, "NVIDIA B200", tensor_memory_columns=512),
        _builtin("sm_103", 227, 148, "NVIDIA B300 SXM6 AC", tensor_memory_columns=512),
        _builtin("sm_120", 99, 188, "NVIDIA RTX PRO 6000 Blackwell Server Edition"),
        _builtin("sm_121", 99, 48, "NVIDIA GB10"),
    )
}


# What a value of a manifest's `env` may name, in braces, and the field of the target that takes its place.
PLACEHOLDERS = {"target": "name", "compute_units": "compute_units", "wave_size": "wave_size"}


def filled(text: str, target: Target) -> str:
    for placeholder, field in PLACEHOLDERS.items():
        text = text.replace(f"{{{placeholder}}}", str(getattr(target, field)))
    return text


def backend_of(name: str) -> Backend:
    return "hip" if name.startswith("gfx") else "cuda"


def target_name(text: str) -> str:
    """Normalize an architecture as people and drivers spell it: `GFX942`, `gfx942:xnack-`, `sm_90a`."""
    if text in TARGETS:  # Avoids compiling the patterns at start-up.
        return text
    name = re.sub(r"(:(xnack|sramecc)[+-]?)+$", "", text.strip().lower())
    return re.sub(r"^sm_?(\d+)a?$", r"sm_\1", name)


def is_architecture(name: str) -> bool:
    return re.fullmatch(r"gfx\d{1,2}[0-9a-f]{2}(-strict)?|sm_\d{2,3}", name, re.ASCII) is not None


def version_of(name: str) -> tuple[int, int]:
    """Return the major and minor version that a driver reports for an architecture."""
    digits = name.removesuffix("-strict")[3:]
    return (int(digits[:-2]), int(digits[-2], 16)) if name.startswith("gfx") else divmod(int(digits), 10)


DEFAULT_TARGETS = ("gfx942", "gfx950", "gfx1250", "sm_90")
