"""The lines of a recording. Each is self-contained, so `sort -u` merges recordings."""

import json

import msgspec
from msgspec import Struct

from build_farm.model.arguments import Argument, Group
from build_farm.model.values import Config, Value

# A line has format 2 only if it needs it, so that an older reader refuses it and does not drop its settings.
RECORDING_FORMAT, NEWEST_RECORDING_FORMAT = 1, 2
# Beside a recording: the sources of the kernels that no build could import.
SOURCES_FOLDER = "recorded_kernels"
# Beside a recording: its host code. Each file is named by its SHA-256.
HOST_FOLDER = "recorded_host_code"


def is_recorded_copy(module: str) -> bool:
    """Whether a kernel of this module was built from a recording's copy of its source."""
    return module.startswith(f"{SOURCES_FOLDER}.")


class Occurrence(Struct, frozen=True):
    """When and where a miss happened. A build ignores it."""

    time: str
    host: str
    pid: int
    call_site: str
    shapes: dict[str, str]


class Line(Struct, frozen=True, omit_defaults=True):
    """A variant (`config`), an autotune winner (`when` and `winner`), a file of host code, or what cannot be served."""

    format: int
    kernel: str
    target: str
    signature: Config | None = None
    config: Config | None = None
    when: Config | None = None
    winner: Config | None = None
    unservable: str = ""
    # The compiler's settings at the launch.
    settings: dict[str, str] = {}
    # Shared by the configs that one autotuned launch chooses from, none of which was compiled or timed.
    tuning: str = ""
    # Set for a C or C++ compile that `kernel` started, which `unservable` describes. A build ignores such a line.
    compiler: str = ""
    # The program called `triton.compile` for it, or chose the winner among such calls, as torch.compile does.
    direct: bool = False
    # A file of host code for the toolchain that `kernel` names: its name in a release, and its path from the recording.
    host_file: str = ""
    content: str = ""
    # It did not compile or did not fit, and the program went on.
    fails: bool = False
    # In a miss log. It stays the last field: lines that differ only in it count as one.
    seen: Occurrence | None = None

    @classmethod
    def of_variant(
        cls, kernel: str, target: str, signature: Config, config: Config, settings: dict[str, str]
    ) -> "Line":
        return cls(
            NEWEST_RECORDING_FORMAT if settings or kernel.startswith(f"{SOURCES_FOLDER}/") else RECORDING_FORMAT,
            kernel,
            target,
            signature,
            config,
            settings=settings,
        )

    def failing(self) -> "Line":
        return msgspec.structs.replace(self, format=NEWEST_RECORDING_FORMAT, fails=True)

    def __str__(self) -> str:
        # Fields stay in order, so that a kernel's lines sort together.
        return json.dumps(msgspec.to_builtins(self))


def written(argument: Argument) -> Value:
    """Return an argument in the form of a manifest's `signature`."""
    if isinstance(argument, str):
        return argument
    if isinstance(argument, Group):
        items = list(map(written, argument.items))
        return dict(zip(argument.fields, items, strict=True)) if argument.fields else items
    return {"constant": argument.value} if isinstance(argument.value, str | list | dict) else argument.value
