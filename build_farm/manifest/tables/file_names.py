"""What a table's path says: its architecture or GPU, its sizes, and the labels that `where` can select."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from build_farm.model.targets import Target, is_architecture, target_name
from build_farm.model.targets.products import architecture_of
from build_farm.model.values import Value

_ARCH = re.compile(r"(?<![a-z0-9])(gfx\d{1,2}[0-9a-f]{2}(-strict)?|sm_?\d{2,3}a?)(?![a-z0-9])", re.I | re.ASCII)
_DEVICE = re.compile(r"(?:^|,)device(?:_name)?=([^,]*)")
_SIZE = re.compile(r"([A-Za-z][A-Za-z0-9]*)=(\d{1,18})", re.ASCII)
# vLLM and SGLang leave these out of a name when they have this value.
_DEFAULT_LABELS: dict[str, Value] = {"dtype": None, "block_shape": None, "per_channel_quant": False, "backend": None}


@dataclass(frozen=True)
class File:
    path: Path
    # Relative to the manifest: the folders above that must not matter.
    name: str

    @property
    def is_json(self) -> bool:
        return self.path.suffix.lower() == ".json"

    @cached_property
    def device(self) -> str | None:
        """The GPU in a name such as `E=8,N=512,device_name=NVIDIA_H200.json`."""
        match = _DEVICE.search(self.path.stem.removesuffix("_down"))
        return match[1] if match else None

    @cached_property
    def target(self) -> str | None:
        if self.device and (architecture := architecture_of(self.device)):
            return architecture
        if match := _ARCH.search(self.path.stem):
            return target_name(match[1])
        return next(filter(is_architecture, map(target_name, reversed(self.name.split("/")[:-1]))), None)

    @property
    def family(self) -> str:
        """aiter's name for the kernel: the file's without its architecture and sizes, or a default file's folder."""
        stem = self.path.stem
        return self.path.parent.name if stem == "DEFAULT" else re.sub(r"^gfx\w+-|-\w+=\d+", "", stem)

    def is_named_for(self, target: Target) -> bool:
        return self.device == target.device_name.replace(" ", "_") != ""

    @cached_property
    def sizes(self) -> dict[str, int]:
        return {name: int(size) for name, size in _SIZE.findall(_DEVICE.sub(",", self.path.stem))}

    @cached_property
    def labels(self) -> dict[str, Value]:
        """The parts of a vLLM or SGLang name that are not sizes."""
        if self.device is None:
            return {}
        stem = self.path.stem.removesuffix("_down")
        parts = re.findall(r"(?:^|,)(\w+)=(\[[^\]]*\]|[^,]*)", _DEVICE.sub("", stem))
        written = {name: _label(text) for name, text in parts if name not in self.sizes}
        return _DEFAULT_LABELS | written | {"device_name": self.device, "down": stem != self.path.stem}


def _label(text: str) -> Value:
    if text.startswith("["):
        return list(map(int, re.findall(r"[0-9]{1,18}", text)))
    return {"True": True, "False": False}.get(text, text)
