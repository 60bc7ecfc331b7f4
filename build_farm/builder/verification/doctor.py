"""What this machine has for serving: a driver, GPUs, compilers and a store. It imports no compiler."""

import importlib.metadata
import importlib.util
from collections.abc import Collection, Iterator

from build_farm._patch import SUPPORTED, is_supported_version
from build_farm.model.errors import BuildFarmError, listing
from build_farm.model.release import Root
from build_farm.model.results import Diagnosis
from build_farm.model.targets import TARGETS, target_name
from build_farm.runtime.drivers.libraries import find_driver
from build_farm.runtime.plans import executor_module
from build_farm.store.store import Location, open_store
from build_farm.toolchains.common.compiler_check import CompilerCheck
from build_farm.toolchains.common.packages import folder_of, shared_folder, toolchain_of
from build_farm.toolchains.registry import TOOLCHAINS


def diagnose(store: Location) -> list[Diagnosis]:
    gpus, targets = _gpus()
    in_c = executor_module().__name__.endswith(".c_executor")
    executor = Diagnosis("launch", "executor in C" if in_c else "executor in Python, which is slower")
    return [*gpus, executor, *_libraries(), *_store(store, targets)]


def _gpus() -> tuple[list[Diagnosis], set[str]]:
    try:
        driver = find_driver()
        architectures = list(map(driver.architecture, range(driver.device_count())))
    except BuildFarmError as error:
        return [Diagnosis("driver", "not found", f"{error} Building needs none.")], set()
    diagnoses = [Diagnosis("driver", driver.path)]
    for device, architecture in enumerate(architectures):
        is_known = target_name(architecture) in TARGETS
        diagnoses.append(
            Diagnosis(f"GPU {device}", architecture + ("" if is_known else ", which needs `define_targets`"))
        )
    return diagnoses, set(map(target_name, architectures))


def _libraries() -> Iterator[Diagnosis]:
    for package, (oldest, newest) in SUPPORTED.items():
        if importlib.util.find_spec(package) is None:
            yield Diagnosis(package, "not installed")
            continue
        version = toolchain_of(package).version if package in TOOLCHAINS else importlib.metadata.version(package)
        problems = [] if is_supported_version(package, version) else [f"unsupported: install {oldest} to {newest}"]
        problems += [": ".join(conflict)] if (conflict := shared_folder(package)) else []
        yield Diagnosis(package, f"{version} in {folder_of(package)}", "; ".join(problems))


def _store(location: Location, targets: Collection[str]) -> Iterator[Diagnosis]:
    try:
        store = open_store(location)
        refs = sorted(map(str, store.backend.list_refs())) if store.backend.listable else []
    except BuildFarmError as error:
        yield Diagnosis("store", "not usable", str(error))
        return
    is_empty = store.backend.listable and not refs
    yield Diagnosis("store", store.backend.location, "it has no release: build or fetch one" if is_empty else "")
    for ref in refs:
        try:
            release = store.release(ref)
        except BuildFarmError as error:
            yield Diagnosis(ref, "not usable", str(error))
        else:
            problems = _why_not_served(release.root, release.layout.keys(), targets)
            yield Diagnosis(ref, f"for {listing(release.layout)}", "; ".join(problems))


def _why_not_served(root: Root, held: Collection[str], targets: Collection[str]) -> Iterator[str]:
    built = {target.name for target in root.targets}
    for target in sorted(set(targets) - set(held)):
        yield f"it lacks {target}: {'fetch that target' if target in built else 'add that target to its manifest'}"
    for toolchain in root.toolchains:
        if toolchain.name in SUPPORTED.keys() & TOOLCHAINS.keys() and importlib.util.find_spec(toolchain.name):
            check = CompilerCheck(TOOLCHAINS[toolchain.name], toolchain_of(toolchain.name).version)
            if installed := check.difference(root):
                cause = f"it was built with {toolchain.name} {toolchain.version}, and this is {installed}"
                yield f"{cause}: build with the installed one, or install that one"
