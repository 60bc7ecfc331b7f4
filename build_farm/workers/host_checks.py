"""The checks of the GPU code inside captured files."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from build_farm.elf import CodeObject, InvalidObjectError, read_object
from build_farm.elf.bundles import embedded_objects, is_bundle, unbundle
from build_farm.elf.fatbin import embedded_cubins
from build_farm.model.abi import HostFiles
from build_farm.model.encoding import digest_of
from build_farm.model.errors import listing
from build_farm.model.targets import Target
from build_farm.model.variants import Built, Failed, Resources
from build_farm.toolchains.base import Compiled

# The `e_machine` of AMD's and NVIDIA's code objects.
_GPU_MACHINES, _MACHINE_AT = (b"\xe0\0", b"\xbe\0"), 18
_OTHER_TARGET = "tell the library which GPU to build for, with a variable in `env`"


def check_files(compiled: Compiled, launch: HostFiles, target: Target) -> Built | Failed:
    """The variant's usage of each resource is the most that any kernel in its files needs."""
    contents = {digest_of(data): data for data in compiled.files} if launch.capture else {}
    most, peaks = asdict(Resources(0, 0, 0, 0, 0)), {}
    for file in (file for file in launch.files if file.digest in contents):
        try:
            objects = _objects_in(contents.pop(file.digest))
        except InvalidObjectError as error:
            return _unusable(file.path, str(error), "leave it out of `capture`")
        loaded = _loaded_on(target, objects or [])
        if objects is not None and not loaded:
            holds = listing(sorted(code.target for code in objects)) if objects else "no target (only PTX)"
            return _unusable(file.path, f"it has code for {holds}, and none for {target.name}", _OTHER_TARGET)
        if unresolved := [symbol for code in loaded for symbol in code.unresolved]:
            why = f"it has an undefined symbol that no driver resolves: {listing(unresolved)}"
            return _unusable(file.path, why, "check the name, or link its library")
        for symbol, kernel in (item for code in loaded for item in code.entry_points.items()):
            # Only the library knows the size of a launch.
            for name, value in asdict(replace(kernel.resources, threads=0)).items():
                if value > most[name]:
                    most[name], peaks[name] = value, f"{symbol} in {file.path}"
    launch = replace(launch, capture=launch.capture and replace(launch.capture, peaks=peaks))
    size = sum(file.size for file in launch.files)
    return Built(digest_of(compiled.code), size, launch, Resources(**most), inputs=compiled.inputs)


def _objects_in(data: bytes) -> list[CodeObject] | None:
    """None for a file that has no GPU code."""
    if is_bundle(data):
        return list(map(read_object, unbundle(data)))
    if not data.startswith(b"\x7fELF"):
        return None
    if data.startswith(_GPU_MACHINES, _MACHINE_AT):
        return [read_object(data)]
    objects = embedded_objects(data) or embedded_cubins(data)
    return None if objects is None else list(map(read_object, objects))


def _loaded_on(target: Target, objects: Sequence[CodeObject]) -> list[CodeObject]:
    """NVIDIA's driver also loads a cubin of an earlier minor version, and takes the latest."""
    names = {code.target for code in objects}
    if target.backend == "cuda":
        best = max((name for name in names if name[:-1] == target.name[:-1] and name <= target.name), default="")
    else:
        best = target.name
    return [code for code in objects if code.target == best]


def _unusable(path: str, why: str, remedy: str) -> Failed:
    message = f"{path} cannot be used: {why}"
    return Failed("compile", message, message, remedy)
