"""A manifest's `targets` and `define_targets`."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from build_farm.manifest.fields import Fields, Node, Scalar
from build_farm.manifest.keys import TEXT, Key, Section, Type, integer, mapping_of, section, text_where
from build_farm.model.errors import Position
from build_farm.model.targets import (
    MAX_DEVICES,
    RUNTIME_VERSION,
    TARGETS,
    Target,
    backend_of,
    is_architecture,
    target_name,
    wave_size_of,
)
from build_farm.model.targets.modes import FEATURES, modes_in, overlaid
from build_farm.model.targets.products import target_hint


def find_target(fields: Fields, text: str, at: Position) -> Target | None:
    if target := fields.targets.get(target_name(text)):
        return replace(target, given_modes=overlaid(target.given_modes, modes_in(text)))
    remedy = target_hint(text, fields.targets) + " To add a target, use `define_targets`."
    fields.error("not-found", at, f"unknown target `{text}`", remedy, name=text)
    return None


def distinct(targets: Iterable[Target]) -> tuple[Target, ...]:
    """Return one target of each name. One that is listed in both modes of a feature runs in both."""
    by_name: dict[str, Target] = {}
    for target in targets:
        if (first := by_name.setdefault(target.name, target)).modes != target.modes:
            by_name[target.name] = replace(first, given_modes=tuple(sorted({*first.modes, *target.modes})))
    return tuple(by_name.values())


def _switch(fields: Fields, node: Node, what: str) -> bool | None:
    if isinstance(node, Scalar) and type(node.value) is bool:
        return node.value
    fields.invalid(node.at, f"invalid {what}", "write true or false", expected="boolean")
    return None


def _device_count(fields: Fields, node: Node, what: str) -> int | None:
    count: int | None = integer(1).read(fields, node, what)
    if count and count > MAX_DEVICES:
        fields.error("over-limit", node.at, f"{what} is over {MAX_DEVICES}", "lower it", limit=MAX_DEVICES)
        return None
    return count


_DEVICE_COUNT = Type(integer(1).schema | {"maximum": MAX_DEVICES}, _device_count)
_RUNTIME_VERSION = text_where(
    {"type": ["string", "number"]}, re.compile(RUNTIME_VERSION).fullmatch, "version", "write one such as 7.0.0 or 12.8"
)
_SWITCH = Type({"type": "boolean"}, _switch)
TARGET = Type(
    {"anyOf": [{"enum": list(TARGETS)}, {"type": "string", "pattern": "^([Gg][Ff][Xx]|[Ss][Mm]_?)[0-9]"}]},
    lambda fields, node, what: find_target(fields, fields.text(node, what), node.at),
)
_KEYS = {
    "like": Key("A target of the same vendor, whose limits this one takes.", TARGET),
    "lds_bytes": Key("The LDS that a work-group may use.", integer(1)),
    "max_threads": Key("The threads that a work-group may have.", integer(1)),
    "tensor_memory_columns": Key("The columns of tensor memory.", integer()),
    "wave_size": Key("It must be the architecture's own.", Type({"enum": [32, 64]}, integer(1).read)),
    "compute_units": Key("The CU or SM count that traced host code is told.", integer(1)),
    "device_name": Key("The product's name that traced host code is told.", TEXT),
    "memory_gib": Key("The memory of each GPU that traced host code is told.", integer(1)),
    "device_count": Key("The number of GPUs that traced host code is told.", _DEVICE_COUNT),
    "runtime_version": Key("The version of ROCm or CUDA that traced host code is told.", _RUNTIME_VERSION),
    "xnack": Key("Whether the GPUs run with XNACK on. Prebuilt objects are checked against it.", _SWITCH),
    "sramecc": Key("Whether the GPUs run with SRAM ECC on. Prebuilt objects are checked against it.", _SWITCH),
}


def _define_targets(fields: Fields, node: Node, what: str) -> None:
    mapping = fields.mapping(node, what)
    for text, at in mapping.keys.items():
        name = target_name(text)
        if not is_architecture(name):
            fields.invalid(at, f"invalid architecture `{name}`", "use the compiler's name: gfx1150, sm_87", value=name)
            continue
        keys = Section(_KEYS, fields, mapping.items[text], f"target `{name}`")
        like = keys["like"] if "like" in keys.nodes else fields.targets.get(name)
        if like is None and not keys.nodes.keys() & {"like", "lds_bytes"}:
            remedy = "give `lds_bytes`, or `like: TARGET`"
            fields.error("missing-key", at, f"target `{name}` has no limits", remedy, name="lds_bytes")
        if like and like.backend != backend_of(name):
            fields.invalid(at, f"`{name}` and `{like.name}` are of different vendors", "change `like`", name="like")
        # The architecture fixes the wave size; a wrong one would launch the wrong number of threads.
        wave_size = wave_size_of(name)
        if keys["wave_size"] not in (None, wave_size):
            fields.invalid(at, f"kernels for `{name}` have waves of {wave_size}", "remove the key", name="wave_size")
        target = like or Target(name, 0, 0)
        if target.name != name:  # Another architecture's product says nothing about this one's.
            target = replace(target.stored(), name=name, compute_units=0, device_name="")
        switches = {feature: on for feature in FEATURES if (on := keys.pop(feature)) is not None}
        for feature in switches if backend_of(name) != "hip" else ():
            fields.invalid(at, f"`{name}` has no {feature}, which is AMD's", "remove the key", name=feature)
        modes = overlaid(modes_in(text), [feature + "-+"[on] for feature, on in switches.items()])
        given = {key: value for key, value in keys.items() if key != "like" and value not in (None, "")}
        fields.targets[name] = replace(
            target, **given | {"wave_size": wave_size, "given_modes": overlaid(target.given_modes, modes)}
        )


TARGET_DEFINITIONS = Type(mapping_of(section(_KEYS)).schema, _define_targets)
