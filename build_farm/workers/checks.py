"""What every code object must pass. Whether it fits is `analysis.limits`, which also applies to cached ones."""

import struct

from msgspec.structs import astuple, replace

from build_farm.elf import CodeObject, InvalidObjectError, read_object
from build_farm.model import abi
from build_farm.model.abi import Launch
from build_farm.model.encoding import digest_of
from build_farm.model.errors import listing
from build_farm.model.targets import Target
from build_farm.model.variants import Built, Failed, Resources, Specialization
from build_farm.toolchains.base import Compiled
from build_farm.workers.host_checks import check_files


def check_object(compiled: Compiled, specialization: Specialization, target: Target) -> Built | Failed:
    launch = compiled.launch
    if isinstance(launch, abi.HostFiles):
        return check_files(compiled, launch, target)
    try:
        code = read_object(compiled.code)
    except InvalidObjectError as error:
        return _unusable(str(error))
    if code.target != target.name:
        return _unusable(f"it is for {code.target}, not {target.name}")
    if code.unresolved:
        how = " with `extern_libs`" if isinstance(launch, abi.TypedLaunch) else ""
        remedy = f"check the name, or supply its library{how}"
        return _unusable(f"it has an undefined symbol that no driver resolves: {listing(code.unresolved)}", remedy)
    usages = []
    for inner in compiled.inner_launches if isinstance(launch, abi.HostLaunch) else [launch]:
        if why := _unlaunchable(code, inner, target):
            is_given = isinstance(launch, abi.RawLaunch) and launch.threads > 0
            return _unusable(why, "check `block`, and the kernel's launch bounds") if is_given else _unusable(why)
        usage = code.entry_points[inner.symbol].resources
        usages.append(replace(usage, lds_bytes=usage.lds_bytes + inner.dynamic_lds_bytes, threads=inner.threads))
    if isinstance(launch, abi.TypedLaunch):
        arguments = code.entry_points[launch.symbol].arguments
        codes = abi.slot_codes(abi.passed(specialization.arguments, launch.descriptors))
        ours, theirs = [struct.calcsize(f"<{code}") for code in codes], [argument.size for argument in arguments]
        if ours != theirs:
            return _unusable(f"its arguments have the sizes {theirs}, and a launch would pass {ours}")
        launch = replace(launch, offsets=tuple(argument.offset for argument in arguments))
    # One object may hold several kernels. It fits if the most that any of them needs does.
    least = Resources(0, 0, 0, 0, 0, tensor_memory_columns=compiled.tensor_memory_columns)
    most = Resources(*(max(column) for column in zip(*map(astuple, [least, *usages]), strict=True)))
    return Built(digest_of(compiled.code), len(compiled.code), launch, most)


def _unlaunchable(code: CodeObject, launch: Launch, target: Target) -> str | None:
    entry = code.entry_points.get(launch.symbol)
    if entry is None:
        return f"it lacks the entry symbol {launch.symbol} (it has: {listing(code.entry_points)})"
    if entry.wave_size != target.wave_size:
        return f"its waves have {entry.wave_size} threads, not {target.wave_size}"
    # Past the target's limit the ELF just claims the limit, and that overrun has a better message.
    if entry.resources.threads < launch.threads <= target.max_threads:
        return f"it allows {entry.resources.threads} threads, and the launch has {launch.threads}"
    return None


def _unusable(why: str, remedy: str = "use a supported compiler release") -> Failed:
    message = f"the code object cannot be used: {why}"
    return Failed("compile", message, message, remedy)
