"""A manifest's `targets` and `define_targets`."""

from typing import Any

import msgspec

from build_farm.manifest.document import Node
from build_farm.manifest.fields import Fields
from build_farm.model.errors import Position, did_you_mean
from build_farm.model.targets import TARGETS, Target, backend_of, is_architecture, target_name, wave_size_of

_NUMBERS = ("wave_size", "lds_bytes", "max_threads", "tensor_memory_columns", "compute_units")


class TargetTable:
    """The built-in targets, and those that one manifest defines."""

    def __init__(self, definitions: Node | None, fields: Fields) -> None:
        self._fields = fields
        self._known = dict(TARGETS)
        mapping = fields.mapping(definitions, "`define_targets`")
        for key, node in mapping.items.items():
            self._define(target_name(key), node, mapping.keys[key])

    def find(self, node: Node) -> Target | None:
        return self.named(self._fields.text(node, "a target") or "", node.at)

    def named(self, text: str, at: Position) -> Target | None:
        if target := self._known.get(target_name(text)):
            return target
        remedy = did_you_mean(target_name(text), self._known) + " To add a target, use `define_targets`."
        self._fields.note(at, f"unknown target `{text}`", remedy)
        return None

    def select(self, node: Node | None) -> tuple[Target, ...]:
        return tuple(dict.fromkeys(filter(None, map(self.find, self._fields.several(node)))))

    def _define(self, name: str, node: Node, at: Position) -> None:
        if not is_architecture(name):
            self._fields.note(at, f"`{name}` is no architecture", "use the compiler's name: gfx1151, sm_89")
            return
        keys = self._fields.record(node, f"target `{name}`", ("like", "device_name", *_NUMBERS))
        like = self.find(keys["like"]) if "like" in keys else self._known.get(name)
        numbers = {
            key: self._fields.count(keys[key], f"`{key}`", least=int(key != "tensor_memory_columns")) or 0
            for key in _NUMBERS
            if key in keys
        }
        if like is None and "like" not in keys and "lds_bytes" not in keys:
            self._fields.note(at, f"target `{name}` has no limits", "give `lds_bytes`, or `like: TARGET`")
        if like and like.backend != backend_of(name):
            self._fields.note(at, f"`{name}` and `{like.name}` are of different vendors", "change `like`")
        # The architecture fixes the wave size; a wrong one would launch the wrong number of threads.
        wave_size = wave_size_of(name)
        if numbers.get("wave_size", wave_size) != wave_size:
            self._fields.note(at, f"kernels for `{name}` have waves of {wave_size}", "remove `wave_size`")
        # Another architecture's product says nothing about this one's.
        changes: dict[str, Any] = {} if like and like.name == name else {"compute_units": 0, "device_name": ""}
        changes |= numbers | {"wave_size": wave_size}
        if device_name := self._fields.text(keys.get("device_name"), "`device_name`"):
            changes["device_name"] = device_name
        self._known[name] = msgspec.structs.replace(like or Target(name, 0, 0), name=name, **changes)
