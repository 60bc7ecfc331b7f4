"""The architectures that we know, with their limits. docs/reference/targets.md names the sources."""

import re
from typing import Literal, TypeAlias

from msgspec import Struct

from build_farm.model.modes import overlaid

Backend: TypeAlias = Literal["hip", "cuda"]
KIB = 1024
_DEFAULT_MODES = dict.fromkeys(("gfx908", "gfx90a", "gfx942", "gfx950"), ("sramecc+", "xnack-")) | {
    "gfx1250": ("xnack+",)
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
    # The modes that the manifest says its GPUs run in, such as `xnack+`. A release does not store them.
    given_modes: tuple[str, ...] = ()

    @property
    def modes(self) -> tuple[str, ...]:
        """The modes that its GPUs run in, as far as they are known."""
        return overlaid(_DEFAULT_MODES.get(self.name, ()), self.given_modes)

    @property
    def backend(self) -> Backend:
        return backend_of(self.name)


TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", wave_size=64, lds_bytes=64 * KIB, compute_units=104, device_name="AMD Instinct MI210"),
        Target("gfx942", wave_size=64, lds_bytes=64 * KIB, compute_units=304, device_name="AMD Instinct MI300X"),
        Target("gfx950", wave_size=64, lds_bytes=160 * KIB, compute_units=256, device_name="AMD Instinct MI355X"),
        Target("gfx1100", wave_size=32, lds_bytes=64 * KIB, compute_units=48, device_name="AMD Radeon RX 7900 XTX"),
        Target("gfx1201", wave_size=32, lds_bytes=64 * KIB, compute_units=32, device_name="AMD Radeon RX 9070 XT"),
        Target("gfx1250", wave_size=32, lds_bytes=320 * KIB, compute_units=256, device_name="AMD Instinct gfx1250"),
        Target("sm_80", wave_size=32, lds_bytes=163 * KIB, compute_units=108, device_name="NVIDIA A100-SXM4-80GB"),
        Target("sm_90", wave_size=32, lds_bytes=227 * KIB, compute_units=132, device_name="NVIDIA H100 80GB HBM3"),
        Target(
            "sm_100",
            wave_size=32,
            lds_bytes=227 * KIB,
            tensor_memory_columns=512,
            compute_units=148,
            device_name="NVIDIA B200",
        ),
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


def wave_size_of(name: str) -> int:
    """Return the wave size of Triton's code: 64 up to gfx9, and 32 elsewhere."""
    return 64 if name.startswith("gfx") and len(name) == len("gfx942") else 32


def target_name(text: str) -> str:
    """Normalize an architecture as people and drivers spell it: `GFX942`, `gfx942:xnack-`, `sm_90a`."""
    if text in TARGETS:  # Avoids compiling the patterns at start-up.
        return text
    name = re.sub(r"(:(xnack|sramecc)[+-]?)+$", "", text.strip().lower())
    return re.sub(r"^sm_?(\d+)a?$", r"sm_\1", name)


def is_architecture(name: str) -> bool:
    return re.fullmatch(r"gfx\d{1,2}[0-9a-f]{2}|sm_\d{2,3}", name) is not None


DEFAULT_TARGETS = ("gfx942", "gfx950", "gfx1250", "sm_90")
