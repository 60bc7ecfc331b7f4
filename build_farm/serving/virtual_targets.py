"""The options of `record` and `check` that describe a virtual GPU."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from build_farm.model.calls import NATIVE_OP, NATIVE_OP_FORMS
from build_farm.model.errors import UsageError, listing
from build_farm.model.targets import MAX_DEVICES, RUNTIME_VERSION, TARGETS, Target, target_name
from build_farm.model.targets.modes import modes_in

# The greatest value of each number. The keys are those of `define_targets`.
_NUMBERS = {"compute_units": 2**16, "memory_gib": 2**20, "device_count": MAX_DEVICES}
_TEXTS = {"device_name": ".+", "runtime_version": RUNTIME_VERSION}


class GpuOptions(Struct, frozen=True):
    targets: Sequence[str]
    native_ops: Sequence[str]
    gpu: Mapping[str, Any]

    def resolved(self, defined: Mapping[str, Target] = {}) -> list[Target]:
        """`defined` adds to the built-in targets. Raises UsageError."""
        if not self.targets and (self.native_ops or self.gpu):
            raise UsageError("options of the virtual GPU need --target. Add it, or leave them out to use a real GPU.")
        for text in self.native_ops:
            if not re.fullmatch(NATIVE_OP, text):
                raise UsageError(f"invalid native op {text!r}: {NATIVE_OP_FORMS}.")
        for key, value in self.gpu.items():
            _check(key, value)
        known, targets = TARGETS | dict(defined), []
        for text in self.targets:
            if (target := known.get(target_name(text))) is None:
                raise UsageError(f"--target {text}: unknown target. These are known: {listing(known, len(known))}.")
            targets.append(replace(target, given_modes=tuple(modes_in(text)), **self.gpu))
        return list(dict.fromkeys(targets))


def _check(key: str, value: Any) -> None:
    if key in _NUMBERS:
        if type(value) is not int or not 1 <= value <= _NUMBERS[key]:
            raise UsageError(f"invalid {key} {value!r}: give a whole number from 1 to {_NUMBERS[key]:,}.")
    elif key not in _TEXTS:
        raise UsageError(f"unknown key `{key}` in `gpu`: use {listing([*_NUMBERS, *_TEXTS])}.")
    elif not isinstance(value, str) or not re.fullmatch(_TEXTS[key], value):
        example = "a version such as 7.0.0 or 12.8" if key == "runtime_version" else "one line of text"
        raise UsageError(f"invalid {key} {value!r}: give {example}.")
