"""One code object in full: why it exists, how it is launched, and its assembly."""

from collections.abc import Iterator
from itertools import chain, repeat

import msgspec

from build_farm.analysis.inspection import Inspection
from build_farm.analysis.occupancy import CORES, occupancy
from build_farm.analysis.pairing import Member
from build_farm.model import abi
from build_farm.model.shapes import show_shapes
from build_farm.model.values import show_config
from build_farm.report.json_output import Document, signature_of, variant_document
from build_farm.report.text import labelled, show_settings, table

_NOT_IN_LAUNCH_LINE = ("is", "offsets", "slots", "types", "names", "launcher", "files", "capture", "requires")


def inspection_document(inspection: Inspection) -> Document:
    return {
        "release": inspection.release,
        "variants": [
            variant_document(member)
            | {"occupancy": occupancy(member.built.resources, member.target), "arguments": list(_arguments(member))}
            for member in inspection.members
            if member.built
        ],
        "assembly": inspection.assembly or None,
        "no_assembly": inspection.no_assembly or None,
    }


def inspection_lines(inspection: Inspection) -> Iterator[str]:
    for member in inspection.members:
        yield from _member_lines(member)
        yield ""
    yield inspection.assembly.rstrip() or f"No assembly: {inspection.no_assembly}"


def _member_lines(member: Member) -> Iterator[str]:
    built, origin, target = member.built, member.origin, member.target
    assert built is not None
    usage, core, waves = built.resources, CORES.get(target.name), occupancy(built.resources, target)
    launch = msgspec.to_builtins(built.launch)
    yield f"{origin.entry} on {target.name}"
    yield from labelled(
        {
            "kernel": str(member.kernel),
            "config": show_config(member.specialization.chosen(member.kernel)),
            "with": show_settings(member.specialization.knobs),
            "rows": "\n".join(origin.rows),
            "shapes": show_shapes(origin.shapes),
            "object": f"{built.digest}, {built.size:,} bytes",
            "usage": f"LDS {usage.lds_bytes:,} of {target.lds_bytes:,} bytes\n"
            f"registers {usage.registers:,}{f' of {core.registers_per_thread:,}' if core else ''}, "
            f"spills {usage.spills:,}, scratch {usage.scratch_bytes:,} bytes"
            + ("" if waves is None else f"\noccupancy {waves:g} waves per SIMD"),
            "launch": show_config({name: value for name, value in launch.items() if name not in _NOT_IN_LAUNCH_LINE}),
            "host": launch.get("launcher", ""),
            "tools": "\n".join(map(": ".join, launch.get("capture", {}).get("tools", {}).items())),
            "files": "\n".join(f"{file.digest}  {file.size:>11,}  {file.path}" for file in built.files),
        }
    )
    rows = [
        ("-" if item["offset"] is None else str(item["offset"]), item["name"], item["type"])
        for item in _arguments(member)
    ]
    yield from (f"  {line}" for line in table(("offset", "argument", "type"), rows) if not built.files)


def _arguments(member: Member) -> Iterator[Document]:
    """List each run-time argument with its offset in the launch's buffer. A host launcher's arguments have none."""
    assert member.built is not None
    launch = member.built.launch
    if not isinstance(launch, abi.TypedLaunch):
        slots = zip(launch.offsets, launch.slots, strict=True) if isinstance(launch, abi.RawLaunch) else ()
        offsets = [at for at, code in slots if not code.endswith("x")]
        for (name, type_), offset in zip(signature_of(member).items(), chain(offsets, repeat(None)), strict=False):
            yield {"name": name, "type": type_, "offset": offset}
        return
    slot = 0
    for item in abi.passed(member.specialization.arguments, launch.descriptors):
        name = member.kernel.parameters[item.path[0]].name + "".join(f"[{at}]" for at in item.path[1:])
        yield {"name": name, "type": item.type, "offset": launch.offsets[slot]}
        slot += len(item.codes)
