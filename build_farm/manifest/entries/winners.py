"""The key `winners`: pinned `@autotune` winners, written out or taken from a recording."""

from build_farm.manifest.entries.common import CONFIG
from build_farm.manifest.entries.recording import read_lines, row_of
from build_farm.manifest.fields import Fields, Node, Scalar
from build_farm.manifest.keys import ROW, TEXT, Key, Section, Type, list_of, section, section_schema
from build_farm.model.manifest import Pin, Row

_KEYS = {
    "when": Key("The arguments of the launch; a tensor goes by its element type.", ROW),
    "config": Key("The built config to take without timing.", CONFIG, required=True),
}
_CALL_KEYS = _KEYS | {"kernel": Key("The name of the kernel that it is for.", TEXT)}


def pin_of(keys: Section) -> Pin:
    return Pin(keys["when"] or Row({}, keys.at), keys["config"] or Row({}, keys.at), keys.get("kernel") or "")


def _pins(fields: Fields, node: Node, what: str) -> list[Pin]:
    if not isinstance(node, Scalar):
        return [pin_of(Section(_CALL_KEYS, fields, node, what))]
    before, path = len(fields.problems), fields.folder / node.text
    pins = [
        Pin(row_of(line.when, at), row_of(line.winner, at), line.kernel, line.target)
        for line, at in read_lines(path, node.at, fields)
        if line.winner is not None and not line.direct
    ]
    if not pins and len(fields.problems) == before:
        fields.error("empty", node.at, f"{path} holds no autotune winner", "record on a real GPU", path=path)
    return pins


KERNEL_WINNERS = Key("Pinned `@autotune` winners.", list_of(section(_KEYS)))
CALL_WINNERS = Key(
    "Pinned `@autotune` winners, or recordings that hold them.",
    list_of(Type({"if": {"type": "string"}, "else": section_schema(_CALL_KEYS)}, _pins)),
)
