"""Serves captured files: points their variables at them, and skips builds that would only recreate them."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from build_farm.model.capture import CAPTURED, Capture
from build_farm.model.errors import CompileRefusedError, LaunchError, MissError, StaleKernelError, listing
from build_farm.model.targets import target_name
from build_farm.runtime.catalog import Catalog
from build_farm.runtime.drivers.probe import first_architecture
from build_farm.serving.host import cpp_compiles, host_code
from build_farm.serving.host.host_code import HostCode
from build_farm.serving.misses import Miss
from build_farm.serving.policy import CAPTURE_TARGET, VIRTUAL_GPU, Policy
from build_farm.serving.session import SESSION
from build_farm.trace import recipes
from build_farm.trace.commands import Command, Compile


class _Restored(NamedTuple):
    root: Path
    codes: list[HostCode]


_ACTIVE: list[_Restored] = []


def variables(policy: Policy, catalogs: Sequence[Catalog]) -> dict[str, str]:
    """Restore the files for a program that is about to start, and return its variables. Warnings come later."""
    target, codes = _for_this_gpu(policy, catalogs)
    root = host_code.restore(code for code in codes if not code.refusal) if codes else Path()
    return {CAPTURE_TARGET: target} | _folders(root, codes)


def install() -> None:
    """Restore the files of the active releases for this process."""
    target, codes = _for_this_gpu(SESSION.policy, SESSION.catalogs)
    os.environ[CAPTURE_TARGET] = target
    if codes:
        _ACTIVE[:] = [_Restored(root := host_code.restore(codes), codes)]
        os.environ |= _folders(root, codes)
        cpp_compiles.claim(_miss_of, _replacement_script)
        if os.environ.get(VIRTUAL_GPU):
            from build_farm.trace.gpu.native_files import stand_in_under

            stand_in_under(root)


def why_stale(code: HostCode) -> str:
    """Compare what captured files were built from with what this process has. It may lack torch, or any source."""
    if not code.launch.capture:
        return ""
    here = recipes.abi_versions()
    reasons = [
        f"it was built for {name} {built}, and this is {here[name]}"
        for name, built in code.requires.items()
        if here.get(name, built) != built
    ]
    # At Python's start, the program's own folder is not on the path yet.
    is_script = os.path.isfile(sys.argv[0])
    folders = (os.path.dirname(os.path.realpath(sys.argv[0])) if is_script else "", *sys.path)
    sources = code.launch.capture.sources
    if changed := [name for name, built in sources.items() if _digest_on(folders, name) not in (None, built)]:
        reasons.append(f"{listing(changed, 4)} changed")
    stale = f"the host code of `{code.entry}` in {code.catalog} is stale: {'; '.join(reasons)}. Build again."
    return stale if reasons else ""


def _digest_on(folders: Sequence[str], name: str) -> str | None:
    paths = (Path(folder, name) for folder in folders)
    return next((recipes.source_digest(path.read_bytes()) for path in paths if os.path.isfile(path)), None)


def _for_this_gpu(policy: Policy, catalogs: Sequence[Catalog]) -> tuple[str, list[HostCode]]:
    """Return the target and its captures. A stale capture's `refusal` says why it is stale."""
    if not (codes := host_code.find(CAPTURED, None, catalogs, policy)):
        return "", []
    held = {ref.target for catalog in catalogs for ref in catalog.held()}
    target = os.environ.get(CAPTURE_TARGET) or (min(held) if len(held) == 1 else _first_gpu(catalogs))
    return target, [replace(code, refusal=code.refusal or why_stale(code)) for code in codes if code.target == target]


def _first_gpu(catalogs: Sequence[Catalog]) -> str:
    try:
        return target_name(first_architecture({item.backend for catalog in catalogs for item in catalog.root.targets}))
    except LaunchError as error:
        SESSION.warn_once(f"captured files are not restored: {error} To name the target, set {CAPTURE_TARGET}.")
        return ""


def _captures(codes: Sequence[HostCode]) -> Iterator[tuple[HostCode, Capture]]:
    return ((code, code.launch.capture) for code in codes if code.launch.capture)


def _folders(root: Path, codes: Sequence[HostCode]) -> dict[str, str]:
    folders = {name: str(root / name) for _, capture in _captures(codes) for name in capture.variables}
    for folder in folders.values():
        os.makedirs(folder, exist_ok=True)
    # A library writes nvcc's path into its build file before it learns that there is nothing to compile.
    has_toolkit = {"CUDA_HOME", "CUDA_PATH"} & {*os.environ} or shutil.which("nvcc") or os.path.isdir("/usr/local/cuda")
    if not has_toolkit and any(capture.recipes and "nvcc" in capture.tools for _, capture in _captures(codes)):
        folders["CUDA_HOME"] = str(root / "no-toolkit")
    return folders


def _replacement_script(command: Command) -> str | None:
    """Return a script to run in place of a build whose results are restored, or of a missing build tool's probe."""
    parts, codes = list(command.parts()), _ACTIVE[0].codes
    if len(parts) != 1:
        return None
    if parts[0].words[1:] == ("--version",) and not parts[0].is_compiler and not shutil.which(parts[0].words[0]):
        versions = (capture.tools.get(parts[0].program) for _, capture in _captures(codes))
        return next((f"echo {shlex.quote(version)}" for version in versions if version), None)
    is_restored, error = _verdict(parts[0])
    if error or not is_restored:
        return None
    host_code.restore(codes)  # A compile that the policy permitted may have replaced the files since.
    return "exit 0"


def _verdict(part: Command) -> tuple[bool, MissError | None]:
    """Whether a capture holds what a command would build, and the error if that may not be used."""
    ((root, codes),) = _ACTIVE
    if (place := recipes.place_of(part, root)) is None:
        return False, None
    wanted = recipes.recipe_of(part, root)
    for code, capture in _captures(codes):
        built = next((recipe for recipe in capture.recipes if wanted and recipe.product == wanted.product), None)
        if wanted and built and not code.refusal:
            why = recipes.recipe_difference(built, wanted, exact=SESSION.policy.exact)
            message = (
                f"{place} is stale: {why} since `{code.entry}` of {code.catalog} was captured. Build again. "
                "If one of this program's variables causes the difference, set it in the manifest's `env` too."
            )
            return True, StaleKernelError(message) if why else None
    variable = place.partition("/")[0]
    refusals = (code.refusal for code, capture in _captures(codes) if code.refusal and variable in capture.variables)
    return False, next((CompileRefusedError(f"{place} cannot be served: {why}") for why in refusals), None)


def _miss_of(compile_: Compile) -> Miss | None:
    """A compile that a release was meant to cover is a miss, with or without `--no-cpp-compiles`."""
    error = next((error for _, error in map(_verdict, compile_.parts) if error), None)
    return None if error is None else Miss(compile_.modules, lambda: cpp_compiles.line_of(compile_), lambda: error)
