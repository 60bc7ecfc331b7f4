"""What every code object must pass. Whether it fits is `model.limits`, which also applies to cached ones."""

import struct

import msgspec

from build_farm.model import abi
from build_farm.model.encoding import digest_of
from build_farm.model.errors import listing
from build_farm.model.targets import Target
from build_farm.model.variants import Built, Failed, Specialization
from build_farm.objects import InvalidObjectError, read_object
from build_farm.toolchains.contract import Compiled


def check_object(compiled: Compiled, specialization: Specialization, target: Target) -> Built | Failed:
    launch = compiled.launch
    try:
        code = read_object(compiled.code)
    except InvalidObjectError as error:
        return _unusable(str(error))
    if code.target != target.name:
        return _unusable(f"it is for {code.target}, not {target.name}")
    if code.unresolved:
        remedy = "check the name, or supply its library with `extern_libs`"
        return _unusable(f"it has an undefined symbol that no driver resolves: {listing(code.unresolved)}", remedy)
    entry = code.entry_points.get(launch.symbol)
    if entry is None:
        return _unusable(f"it lacks the entry symbol {launch.symbol} (it has: {listing(code.entry_points)})")
    if entry.wave_size != target.wave_size:
        return _unusable(f"its waves have {entry.wave_size} threads, not {target.wave_size}")
    # Past the target's limit the ELF just claims the limit, and that overrun has a better message.
    if entry.resources.threads < launch.threads <= target.max_threads:
        return _unusable(f"it allows {entry.resources.threads} threads, and the launch has {launch.threads}")
    codes = abi.slot_codes(abi.passed(specialization.arguments, launch.descriptors))
    ours, theirs = [struct.calcsize(f"<{code}") for code in codes], [size for _, size in entry.arguments]
    if ours != theirs:
        return _unusable(f"its arguments have the sizes {theirs}, and a launch would pass {ours}")
    return Built(
        digest_of(compiled.code),
        len(compiled.code),
        msgspec.structs.replace(launch, offsets=tuple(offset for offset, _ in entry.arguments)),
        msgspec.structs.replace(
            entry.resources,
            lds_bytes=entry.resources.lds_bytes + launch.dynamic_lds_bytes,
            threads=launch.threads,
            tensor_memory_columns=compiled.tensor_memory_columns,
        ),
    )


def _unusable(why: str, remedy: str = "use a supported compiler release") -> Failed:
    message = f"the code object cannot be used: {why}"
    return Failed("compile", message, message, remedy)
