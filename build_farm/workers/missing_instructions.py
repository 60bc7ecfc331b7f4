"""Finds which intrinsic or instruction a target lacks, from what the compiler printed and the IR that it was given."""

import re

from msgspec.structs import replace

from build_farm.model.errors import listing
from build_farm.model.variants import Failed
from build_farm.workers.diagnosis import split_log

_MAX_NAMES = 3
_INTRINSIC = r"(llvm\.(?:amdgcn|nvvm)\.[\w.]*\w)"
_NAMED = [
    re.compile(pattern, re.M)
    for pattern in (
        # The type legalizer prints its node on the line before the abort, whose message names nothing.
        rf"^(?:Expand|Promote|Soften|Split|Widen|Scalarize)\w* .{{0,200}}?= {_INTRINSIC}",
        rf"^LLVM ERROR: Cannot select: .{{0,200}}?{_INTRINSIC}",
        rf"error: .*?{_INTRINSIC} requires target feature",
        rf"error: .*intrinsic not supported on subtarget.*?{_INTRINSIC}",
        r"error: (?:instruction not supported on this GPU|invalid instruction).*\n\s*([a-z]\w+)",
        r"error: no libcall available for (\w+)",
        r"error +: (?:Instruction|Feature) '([\w.:]+)[^']*' (?:not supported on|requires) \.target",
    )
]
# Errors of the same kind that name nothing.
_UNNAMED = re.compile(r"Do not know how to|Cannot select|Invalid opcode|not supported on subtarget|for constraint '")
_USED = re.compile(rf'@{_INTRINSIC}|\b(rocdl\.[\w.]*\w)(?= %)|\basm (?:\w+ )*"([a-z]\w+)')
# Every kernel has some of these.
_ORDINARY = re.compile(
    r"work(item|group)\.|wave\.id|sreg|barrier|read(first)?lane|buffer\.(rsrc|(load|store)(?!.*lds))"
)


def with_missing_instructions(failure: Failed, log: str, target: str) -> Failed:
    if failure.kind not in ("compile", "crash"):
        return failure
    printed, kept = split_log(log)
    output = f"{printed[:200_000]}\n{failure.message}"
    matches = sorted((match.start(), match[1]) for pattern in _NAMED for match in pattern.finditer(output))
    if names := list(dict.fromkeys(name for _, name in matches))[:_MAX_NAMES]:
        lines = [f"{target} lacks {_both_spellings(name)}" for name in names]
        cause = failure.cause if names[0] in failure.cause else f"{failure.cause} ({names[0]})"
        remedy = f"take a path without it on {target}, declare a fallback that does, or leave this target out"
        return replace(
            failure, message="\n".join([failure.message, *lines]), cause=cause, remedy=remedy, lacks=tuple(names)
        )
    if kept and _UNNAMED.search(failure.message):
        used = dict.fromkeys("".join(groups) for groups in _USED.findall(list(kept.values())[-1]))
        if names := [name for name in used if not _ORDINARY.search(name)]:
            uses = listing(map(_both_spellings, names), 6)
            line = f"the compiler does not say what {target} lacks; the kernel uses {uses}"
            return replace(failure, message=f"{failure.message}\n{line}")
    return failure


def _both_spellings(name: str) -> str:
    """Spell a name with LLVM's dots and with the underscores of Python and assembly, since people search for both."""
    bare = re.sub(r"^(llvm\.\w+|rocdl)\.", "", name)
    other = bare.replace(".", "_") if "." in name else name.replace("_", ".")
    return name if other == name else f"{name} ({other})"
